"""Small runs, and ways to look inside them."""

import hashlib
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

import raytrain
from raytrain.deferred import computed
from raytrain.runs.folder import RunFolder
from raytrain.runs.journal import JournalReader
from raytrain.stored_tensors import open_tensors
from tests.support.servers import require

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "raytrain"]

# An LSTM with dropout and Adam, in three slices of which the last is short. An epoch has 25 steps.
LSTM = {
    "run": {"dir": "run"},
    "data": {"train": "train.txt", "valid": "valid.txt", "test": "test.txt"},
    "task": {"window": 6, "sample_tokens": 5},
    "model": {"kind": "lstm", "hidden": 12, "layers": 2, "dropout": 0.3},
    "optimizer": {"kind": "adam", "lr": 0.02, "clip": 0.5},
    "train": {"steps": 30, "batch_size": 8, "micro_batch_size": 3},
    "log": {"every_steps": 1},
    "checkpoint": {"every_seconds": 120},  # On a busy machine, `auto` would add saves to those that a test counts.
    "cluster": {"launcher": "local", "gpus_per_worker": 0},
    "tracking": {"uri": "none"},
}
TRANSFORMER = {"model.kind": "transformer", "model.heads": 2, "model.tied": True}
ROTARY = {**TRANSFORMER, "model.positions": "rotary"}
LLAMA = {"model.kind": "llama", "model.hidden": 16, "model.kv_heads": 2, "model.mlp_hidden": 24}


def write_corpus(folder):
    generator = random.Random(0)
    subjects = ["cat", "dog", "owl", "fox"]
    verbs = ["sat", "ran", "hid"]
    places = ["here", "there", "away"]
    for name, lines in (("train", 243), ("valid", 31), ("test", 23)):
        sentences = (" ".join(map(generator.choice, (["the"], subjects, verbs, places))) for _ in range(lines))
        Path(folder, f"{name}.txt").write_text("\n".join(sentences) + "\n")


def train(*overrides, config=LSTM, **options):
    return raytrain.train(config, *overrides, **options)


def refusal(*overrides, **options):
    before = snapshot()
    with pytest.raises(raytrain.InputError) as caught:
        train(*overrides, **options)
    assert snapshot() == before
    return str(caught.value)


def cli(*arguments, variables=None):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, env={**os.environ, **(variables or {})}
    )


def entries(run="run"):
    return list(JournalReader(RunFolder.open(run)).new_entries())


def curve(name, run="run"):
    """A metric by step. Where a step ran twice, both values must be the same."""
    values = {}
    for entry in entries(run):
        if name in entry.metrics:
            assert repr(values.setdefault(entry.step, entry.metrics[name])) == repr(entry.metrics[name])
    return values


def warnings(run="run"):
    return "\n".join(entry.text for entry in entries(run) if entry.kind == "warning")


def stored(file="model.safetensors", run="run"):
    tensors = open_tensors(RunFolder.open(run).checkpoints.load_latest(print).files[file])
    return {name: computed(tensor) for name, tensor in tensors.items()}


def saved_steps(run="run"):
    return sorted(name.step for name in RunFolder.open(run).checkpoints.folders())


def snapshot(folder="."):
    """Everything under a folder, to show that nothing changed."""
    return {path: path.is_file() and hashlib.sha256(path.read_bytes()).digest() for path in Path(folder).rglob("*")}


def shared_data(name):
    path = ROOT.parent / "shared" / "data" / name
    require(path.exists(), f"The data set {name}")
    return path
