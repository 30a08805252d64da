"""Every part of the training state has one interface, and a checkpoint holds whichever parts are registered."""

import json
from pathlib import Path

import pytest
import torch

from raytrain.engine.checkpoint.state import TrainingState
from raytrain.engine.loop import Loop
from tests.support.runs import stored, train

pytestmark = pytest.mark.usefixtures("corpus")

# Step 5 comes after a validation, and in the middle of a logging interval.
WITH_EVERY_PART = {
    "train.precision": "fp16",
    "optimizer.schedule.kind": "plateau",
    "optimizer.average.kind": "moving",
    "model.kind": "rnn",
    "model.tied": True,
    "eval.every_steps": 2,
    "log.every_steps": 3,
}


def test_every_part_comes_back_as_it_was_saved(monkeypatch):
    saved = {}
    restored = {}
    snapshot = TrainingState.snapshot
    restore = TrainingState.restore

    def copy_parts(state, copies):
        for name, part in state.parts.items():
            content = part.state_dict()
            tensors = {key: tensor.clone() for key, tensor in content.get("tensors", {}).items()}
            copies[name] = tensors, content.get("values")

    def watched_snapshot(state, is_last):
        if state.progress.step == 5:
            copy_parts(state, saved)
        return snapshot(state, is_last)

    def watched_restore(state, *arguments):
        restore(state, *arguments)
        copy_parts(state, restored)

    monkeypatch.setattr(TrainingState, "snapshot", watched_snapshot)
    monkeypatch.setattr(TrainingState, "restore", watched_restore)
    train(WITH_EVERY_PART, "train.steps=5")
    train(WITH_EVERY_PART, "train.steps=6")

    kinds = ["optimizer", "schedule", "average", "loss_scale", "carry", "metrics"]
    assert saved.pop("task") == ({}, None)  # A built-in task has no state.
    assert list(saved) == ["model", "progress", *(f"{kind}/main" for kind in kinds)]
    for name, (tensors, values) in saved.items():
        assert tensors or values, name
        torch.testing.assert_close(restored[name][0], tensors, rtol=0, atol=0)
        assert restored[name][1] == values, name


class StepLog:
    """A part that the engine does not know: the steps that it has seen, as a list and as their sum."""

    def __init__(self):
        self.steps = []
        self.total = torch.tensor(0)

    def state_dict(self):
        return {"tensors": {"total": self.total}, "values": {"steps": self.steps}}

    def load_state_dict(self, state):
        self.total = state["tensors"]["total"]
        self.steps = state["values"]["steps"]


@pytest.mark.parametrize(
    ("name", "key", "values"),
    [("log", "total", {"steps": [3, 4, 5, 6]}), ("log/main", "main/total", {"main": {"steps": [3, 4, 5, 6]}})],
)
def test_a_newly_registered_part_is_saved_and_restored(monkeypatch, name, key, values):
    train("train.steps=2")  # Its checkpoint lacks the part.
    register_parts = TrainingState.__post_init__
    step = Loop.step

    def register_one_more(state):
        register_parts(state)
        state.parts[name] = StepLog()

    def logged_step(loop):
        step(loop)
        log = loop.state.parts[name]
        log.steps.append(loop.progress.step)
        log.total += loop.progress.step

    monkeypatch.setattr(TrainingState, "__post_init__", register_one_more)
    monkeypatch.setattr(Loop, "step", logged_step)
    train("train.steps=4")
    train("train.steps=6")
    assert stored("log.safetensors") == {key: 3 + 4 + 5 + 6}
    newest = max(Path("run/checkpoints").iterdir())
    assert json.loads((newest / "state.json").read_text())["log"] == values
