"""The examples, run as a user runs them."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import raytrain
from raytrain.config.loading import load_config
from tests.support.finetuning import write_files, write_model
from tests.support.runs import ROOT, curve
from tests.support.servers import kill_tree, wait_for

EXAMPLES = ROOT / "examples"
HERE = ["cluster.launcher=local", "cluster.gpus_per_worker=0", "tracking.uri=none"]


def run(script, *overrides):
    result = subprocess.run([sys.executable, EXAMPLES / script, *overrides], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("alternate", [True, False])
def test_nvdm_beats_a_unigram_model_on_held_out_documents(alternate):
    run("nvdm.py", *HERE, f"task.args.alternate={json.dumps(alternate)}", "eval.every_steps=300")
    metrics = raytrain.status("runs/nvdm").metrics
    assert metrics["valid/perplexity"] < 0.95 * metrics["valid/unigram_perplexity"]
    assert ("train/encoder/kl" in metrics) == alternate


def test_double_dqn_reaches_the_values_that_value_iteration_gives():
    run("dqn.py", *HERE)
    values = torch.zeros(4, 4)
    for _ in range(20):
        padded = torch.nn.functional.pad(values[None], (1, 1, 1, 1), "replicate")[0]
        neighbours = torch.stack([padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]])
        values = -1 + 0.9 * neighbours.amax(0)
        values[3, 3] = 0
    learnt = raytrain.load_model("runs/dqn", trust=True)(torch.arange(15)).amax(1)
    torch.testing.assert_close(learnt, values.flatten()[:15], atol=0.02, rtol=0)


def test_distillation_brings_the_student_nearer_to_a_teacher_that_no_checkpoint_holds():
    write_files()
    write_model("gpt2")
    write_model("gpt2", "teacher", n_layer=3)
    settings = ["data.train=chats.jsonl", "model.name=tiny", "task.args.teacher=teacher", "task.args.hard_weight=0"]
    run("finetune/distillation.py", *HERE, *settings, "train.steps=9", "optimizer.lr=0.01")
    divergence = list(curve("valid/divergence", "runs/distillation").values())
    assert divergence[-1] < 0.9 * divergence[0]
    assert not list(Path("runs/distillation/checkpoints").glob("*/task.safetensors"))


def test_the_port_is_shorter_than_the_plain_script():
    plain, port = ((EXAMPLES / "unet" / name).read_text() for name in ("plain.py", "port.py"))
    assert len(port.splitlines()) < len(plain.splitlines())


@pytest.mark.parametrize("path", sorted(EXAMPLES.rglob("*.py")), ids=lambda path: path.name)
def test_an_example_uses_only_public_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom) and "raytrain" in ast.unparse(node):
            assert ast.unparse(node) == "import raytrain"
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "raytrain":
            assert node.attr in raytrain.__all__


@pytest.mark.parametrize("path", sorted(EXAMPLES.rglob("*.yaml")), ids=lambda path: path.name)
def test_an_example_config_loads(path):
    assert load_config(path).model.kind == "huggingface"


def test_the_port_survives_a_kill_and_a_resize_on_ray():
    short = ["train.epochs=3", "tracking.uri=none", "cluster.gpus_per_worker=0", "checkpoint.every_steps=8"]
    run("unet/port.py", *short, *HERE, "run.dir=unbroken")
    unbroken = raytrain.status("unbroken")
    assert unbroken.metrics["valid/dice"] > 0.7
    with subprocess.Popen([sys.executable, EXAMPLES / "unet/port.py", *short, *HERE]) as job:
        wait_for(lambda: Path("runs/unet/latest.json").exists(), "a checkpoint")
        kill_tree(job.pid)
    run("unet/port.py", *short, "data.loaders=2")
    resumed = raytrain.status("runs/unet")
    assert (resumed.attempts, resumed.workers, resumed.weights_sha256) == (2, 2, unbroken.weights_sha256)
