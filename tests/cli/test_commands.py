import json
import math
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import raytrain
from raytrain.cli import app
from tests.support.ranks import KillAfter, train_on
from tests.support.runs import COMMAND, LSTM, TRANSFORMER, train
from tests.support.servers import wait_for
from tests.support.toys import toy


@pytest.fixture(autouse=True)
def _job(corpus):
    Path("job.yaml").write_text(json.dumps(LSTM))


def run(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def report(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout, parse_constant=pytest.fail)


def test_each_command_reports_one_json_object():
    prepared = report("prepare", "job.yaml")
    assert (prepared["vocabulary_size"], prepared["splits"]["train"]) == (13, {"documents": 243, "tokens": 1215})
    status = report("train", "job.yaml")
    assert status == report("status", "run")
    expected = {"state": "finished", "step": 30, "epoch": 1, "checkpoint_step": 30, "attempts": 1, "workers": 1}
    assert expected.items() <= status.items()
    scores = report("eval", "run")
    assert (scores["split"], scores["count"], scores["loss"]) == ("test", 115, status["metrics"]["test/loss"])
    assert scores["perplexity"] == pytest.approx(math.exp(scores["loss"]))
    assert report("generate", "run", "--prompt", "the owl")["text"].startswith("the owl")


def test_each_command_reports_to_people():
    assert "243 documents, 1,215 tokens" in run("prepare", "job.yaml").stdout
    assert "finished at step 30, with 1 epoch done" in run("train", "job.yaml").stdout
    assert "count       155" in run("eval", "run", "--split", "valid").stdout


def test_json_stays_valid_when_a_metric_is_not_finite():
    train("train.steps=1", config=toy("Scripted", scores=["nan"]))
    assert report("status", "run")["metrics"]["valid/loss"] is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "ptb-smal"], "Did you mean ptb-small?"),
        (["status", "absent"], "absent is not a run folder"),
        (["status", "train.txt"], "train.txt"),
        (["eval", "run", "--checkpoint", "7"], "Choose best, latest, or a step: 2."),
        (["eval", "run", "--split", "dev"], "has no dev split"),
        (["eval", "run", "model.hidden=5"], "model.hidden"),
        (["generate", "run", "--temperature", "nan"], "--temperature cannot be nan"),
    ],
)
def test_bad_input_exits_with_2_and_a_message(arguments, message):
    train("train.steps=2")
    result = run(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_run_without_a_checkpoint_says_so():
    train_on(1, setup=KillAfter(1))
    assert "has no checkpoint yet" in run("generate", "run").stderr


def test_other_files_are_scored_with_the_runs_own_vocabulary():
    train()
    Path("other.txt").write_text(Path("valid.txt").read_text() + "unheard of\n")
    assert report("eval", "run", "data.test=valid.txt")["loss"] == report("eval", "run", "--split", "valid")["loss"]
    assert report("eval", "run", "data.test=other.txt")["count"] == 158


def test_code_that_a_run_names_is_run_only_when_trusted():
    train(config=toy("Shrinking"))
    assert "--trust" in run("eval", "run").stderr
    assert report("eval", "run", "--trust")["count"] == 40


@pytest.mark.parametrize("model", [{}, TRANSFORMER])
def test_generation_is_seeded_and_has_learnt_the_grammar(model):
    train(model, "train.steps=150", "model.dropout=0")
    texts = [raytrain.generate("run", tokens=40, seed=seed, top_k=3) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    lines = raytrain.generate("run", "the owl", tokens=13, temperature=0).splitlines()
    assert [(line.split()[0], len(line.split())) for line in lines] == [("the", 4)] * 3


def test_a_prompt_outside_the_vocabulary_is_explained():
    train("train.steps=1")
    assert "read as <unk>: zebra" in run("generate", "run", "--prompt", "the zebra").stderr
    train("train.steps=1", "data.tokenizer=char", "run.dir=characters")
    assert "never seen the character 'Z'" in run("generate", "characters", "--prompt", "Z").stderr


@pytest.mark.parametrize(("how", "exit_status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), ("stop", 0)])
def test_a_signal_or_a_stop_saves_the_step_that_was_reached(how, exit_status):
    command = [*COMMAND, "train", "job.yaml", "train.steps=1000000"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for(Path("run/latest.json").exists, "the first checkpoint")
            if how == "stop":
                raytrain.stop("run")
            else:
                process.send_signal(how)
            _, errors = process.communicate(timeout=120)
        finally:
            process.kill()
    status = raytrain.status("run")
    assert (process.returncode, status.state, status.checkpoint_step) == (exit_status, "stopped", status.step)
    assert "Traceback" not in errors
    limit = f"train.steps={status.step + 3}"
    assert train(limit).weights_sha256 == train(limit, "run.dir=unbroken").weights_sha256


def test_one_process_trains_where_ray_and_mlflow_are_not_installed():
    script = "import sys; sys.modules.update(ray=None, mlflow=None); from raytrain.cli import main; main()"
    subprocess.run([sys.executable, "-c", script, "train", "job.yaml", "train.steps=2"], check=True)
    assert raytrain.status("run").state == "finished"


@pytest.mark.parametrize("command", app.registered_commands, ids=lambda command: command.callback.__name__)
def test_every_commands_help_has_an_example(command):
    name = command.callback.__name__
    assert f"Example: raytrain {name} " in " ".join(run(name, "--help").stdout.split())


@pytest.mark.parametrize("arguments", [["--help"], ["status", "run"], ["train", "job.yaml", "model.hiden=1"]])
def test_quick_commands_import_nothing_heavy(arguments):
    train("train.steps=1")
    traced = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in traced.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "ray", "mlflow", "pyarrow"}
