"""Sweeps that train."""

import json
import shlex
import signal
import subprocess
from pathlib import Path

import pytest
from PIL import Image

import raytrain
from raytrain.runs.folder import RunFolder
from raytrain.storage.location import Location
from tests.support.runs import COMMAND, LSTM, ROOT, cli, entries
from tests.support.servers import wait_for

pytestmark = pytest.mark.usefixtures("corpus")
SABOTAGE = "train.callbacks.s.kind=tests.support.callbacks:Sabotage"
HALVING = ["optimizer.lr=loguniform(1e-4,1e-1)", "sweep.trials=5", "sweep.wave=3", "sweep.stop_early=true"]
HALVING += ["sweep.rungs=[0.2,0.5]", "sweep.keep=0.5", "optimizer.schedule=cosine", "eval.every_steps=10"]


@pytest.fixture(autouse=True)
def _job(workspace):
    Path("job.yaml").write_text(json.dumps(LSTM))


def outcome(report):
    facts = [{key: value for key, value in trial.items() if key != "run"} for trial in report["trials"]]
    return facts, [raytrain.status(trial["run"]).weights_sha256 for trial in report["trials"]]


def test_halving_killed_twice_ends_as_unbroken_and_its_winner_has_the_bits_of_its_command(bucket):
    unbroken = raytrain.sweep("job.yaml", *HALVING, SABOTAGE, "sweep.parallel=2")
    assert [(trial["state"], trial["step"]) for trial in unbroken["trials"]] == [
        *[("finished", 30)] * 2,
        ("stopped early", 15),
        *[("stopped early", 6)] * 2,
    ]
    assert unbroken["best"] == unbroken["trials"][0]["run"]
    assert unbroken["trials"][0]["value"] < unbroken["trials"][1]["value"]
    alone = json.loads(cli(*shlex.split(unbroken["command"])[1:], "--json").stdout)
    best = raytrain.status(unbroken["best"])
    assert (alone["attempts"], best.attempts, alone["weights_sha256"]) == (1, 3, best.weights_sha256)
    assert Image.open(unbroken["plot"]).width > 400

    command = [*COMMAND, "sweep", "job.yaml", *HALVING, SABOTAGE, f"run.dir={bucket}/sweep", "--json"]
    for step, parallel in ((4, 1), (20, 3)):
        process = subprocess.Popen([*command, f"sweep.parallel={parallel}"])
        Path(f"kill-sweep-{step}").write_text(str(process.pid))
        assert process.wait() == -signal.SIGKILL
    Path("kill-trial-25").touch()
    killed = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert outcome(killed) == outcome(unbroken)
    assert Path("done-kill-trial-25").exists()


def test_a_failed_trial_is_reported_and_the_rest_go_on_under_one_parent(mlflow_server, capsys):
    from mlflow import MlflowClient

    tracking = {"tracking": {"uri": mlflow_server, "experiment": "sweep", "name": "rates"}}
    sabotage = [SABOTAGE, "train.callbacks.s.args={lr: 0.02, step: 2}", "train.steps=4"]
    report = raytrain.sweep(LSTM, {"optimizer.lr": [0.001, 0.02, 0.01]}, *sabotage, tracking)
    assert [(trial["settings"]["optimizer.lr"], trial["state"]) for trial in report["trials"]] == [
        (0.01, "finished"),
        (0.001, "finished"),
        (0.02, "failed"),
    ]
    assert "ValueError: a bug in this trial" in report["trials"][2]["error"]
    assert capsys.readouterr().err.count("Preparing the data") == 1
    assert not [line for trial in report["trials"] for line in raytrain.logs(trial["run"]) if "Preparing" in line.text]
    assert report["command"] == "raytrain train run/trial-003 run.dir=run-best"

    for uri in (mlflow_server, "sqlite:///later.db"):
        if uri != mlflow_server:
            raytrain.sync("run", f"tracking.uri={uri}")
        client = MlflowClient(uri)
        runs = {
            run.info.run_name: run for run in client.search_runs([client.get_experiment_by_name("sweep").experiment_id])
        }
        parent = runs.pop("rates")
        assert {name: run.data.tags["mlflow.parentRunId"] for name, run in runs.items()} == {
            f"trial-00{number}": parent.info.run_id for number in (1, 2, 3)
        }
        assert (parent.info.status, parent.data.tags["best.optimizer.lr"]) == ("FINISHED", "0.01")
        assert parent.data.metrics == {"best/loss": report["trials"][0]["value"]}
        assert [artifact.path for artifact in client.list_artifacts(parent.info.run_id)] == ["sweep.png"]
    table = cli("status", "run").stdout
    assert table.split()[:7] == ["trial", "state", "step", "loss", "optimizer.lr", "trial-003", "finished"]
    assert "a bug in this trial" in table


def test_a_combination_that_cannot_train_fails_alone_and_if_all_do_so_does_the_sweep():
    transformer = ["model.kind=transformer", "model.heads=[2,4]", "model.hidden=[6,8]", "train.steps=1"]
    report = raytrain.sweep(LSTM, *transformer)
    assert [trial["settings"] for trial in report["trials"] if trial["error"]] == [
        {"model.heads": 4, "model.hidden": 6}
    ]
    failed = cli("sweep", "job.yaml", "run.seed=[1,2]", "run.dir=other", "eval.metric=absent")
    assert failed.returncode == 1
    assert "Every trial has failed" in failed.stderr
    assert "Traceback" not in failed.stderr
    assert raytrain.sweep("job.yaml", "run.seed=[1,2]", "run.dir=other", "train.steps=1")["state"] == "finished"


def test_another_sweep_is_refused_the_folder_and_the_same_one_trains_nothing():
    Path("own.py").write_text("import raytrain\n\n\nclass Idle(raytrain.Callback):\n    pass\n")
    settings = ["optimizer.lr=uniform(0.01,0.1)", "sweep.trials=2", "train.steps=2", "train.callbacks=own:Idle"]
    first = raytrain.sweep("job.yaml", *settings)
    assert raytrain.sweep("job.yaml", *settings, "sweep.parallel=1", "log.every_steps=2") == {
        **first,
        "command": first["command"].replace(" run.dir", " log.every_steps=2 run.dir"),
    }
    assert [raytrain.status(trial["run"]).attempts for trial in first["trials"]] == [1, 1]

    def refused(*overrides):
        with pytest.raises(raytrain.InputError) as caught:
            raytrain.sweep("job.yaml", *settings, *overrides)
        return str(caught.value)

    assert "began with optimizer.lr=uniform(0.01,0.1)" in refused("optimizer.lr=uniform(0.01,0.2)")
    assert "began with train.steps=2, and this command says 3" in refused("train.steps=3")
    assert "which holds one run" in refused("run.dir=run/trial-001")
    with pytest.raises(raytrain.InputError, match="holds a sweep"):
        raytrain.train("job.yaml")
    more = raytrain.sweep("job.yaml", *settings, "sweep.trials=3")
    assert [trial for trial in more["trials"] if not trial["run"].endswith("3")] == first["trials"]
    settings.append("sweep.trials=3")
    Path("train.txt").write_text(Path("train.txt").read_text() + "the end\n")
    assert "The data files have changed" in refused()
    Path("own.py").write_text(Path("own.py").read_text() + "    edited = True\n")
    assert "own.py has changed" in refused()
    assert len(raytrain.sweep("job.yaml", *settings, "sweep.trials=1", fresh=True)["trials"]) == 1
    assert len(raytrain.list(next(Path("run/earlier").iterdir()))) == 3


@pytest.mark.parametrize("how", ["stop", "signal"])
def test_a_stop_saves_every_trial_and_the_same_command_goes_on(how):
    Path("gate").write_text("0.1")
    settings = ["task.kind=tests.support.toys:Slowed", "task.args.gate=gate", "run.seed=[1,2]", "train.steps=300"]
    process = subprocess.Popen([*COMMAND, "sweep", "job.yaml", *settings, "sweep.parallel=2"])
    trials = ["run/trial-001", "run/trial-002"]

    def has_trained(trial):
        return RunFolder(Location.of(trial)).attempts.newest() and any(entry.metrics for entry in entries(trial))

    wait_for(lambda: all(map(has_trained, trials)), "a step of each")
    if how == "stop":
        assert json.loads(cli("stop", "run", "--json").stdout)["state"] == "stopped"
    else:
        process.terminate()
    assert process.wait() == (0 if how == "stop" else 143)
    for status in map(raytrain.status, trials):
        assert (status.state, status.checkpoint_step) == ("stopped", status.step)
    Path("gate").unlink()
    report = raytrain.sweep("job.yaml", *settings)
    assert [raytrain.status(trial["run"]).attempts for trial in report["trials"]] == [2, 2]


def test_auto_workers_give_a_trial_the_slices_of_its_config_alone(monkeypatch):
    monkeypatch.setattr("raytrain.sweeps.room.cores", lambda: 2)
    auto = ["cluster.launcher=ray", "cluster.workers=auto", "train.micro_batch_size=null", "train.steps=2"]
    report = raytrain.sweep("job.yaml", "run.seed=[1,2]", *auto, "sweep.parallel=2")
    _, attempt = RunFolder.open(report["best"]).attempts.newest()
    assert (attempt.workers, attempt.slice_size) == (1, 4)
    assert "train.micro_batch_size=4" in report["command"]


def test_a_stored_sweep_of_format_1_is_read_whole():
    report = json.loads(cli("status", str(ROOT / "tests/fixtures/sweep"), "--json").stdout)
    assert [(trial["settings"]["optimizer.lr"], trial["state"], trial["step"]) for trial in report["trials"]] == [
        (0.03, "finished", 3),
        (0.01, "stopped early", 1),
        (0.001, "stopped early", 1),
    ]
    assert report["best"].endswith("trial-003")
