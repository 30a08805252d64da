"""Which modules and parameters train: after building, in each phase, and after an evaluation."""

import pytest
import torch
from torch import nn

import raytrain
from raytrain.tasks.task import evaluation_mode
from tests.support.oddities import Fit, Plain, config_of
from tests.support.runs import curve, stored


class Loaded(Plain):
    """Stands for a library's model, whose `from_pretrained` returns it in evaluation mode."""

    @classmethod
    def from_pretrained(cls):
        return cls().eval()


class Composed(Plain):
    def __init__(self):
        super().__init__()
        self.backbone = Loaded.from_pretrained()
        self.teacher = Loaded.from_pretrained().requires_grad_(False)
        self.norm = nn.BatchNorm1d(4).eval()


class ReportingModes(Fit):
    def scalars(self):
        return {f"mode/{name}": float(module.training) for name, module in self.model.named_children()}


class SharedBody(Fit):
    def phases(self):
        return [raytrain.Phase("first", self.model, self.loss), raytrain.Phase("second", self.model, self.loss)]


def train(model, task, *overrides):
    return raytrain.train(config_of(model, task), *overrides, quiet=True)


@pytest.mark.parametrize(("name", "trains"), [("body", 1), ("backbone", 1), ("teacher", 0), ("norm", 0)])
def test_a_pretrained_part_trains_unless_it_is_frozen_and_other_parts_keep_their_mode(name, trains):
    metrics = train(Composed, ReportingModes, "train.steps=3").metrics
    assert [value for key, value in metrics.items() if key.endswith(f"mode/{name}")] == [trains]


def test_freezing_in_one_phase_does_not_reach_another():
    train(Plain, SharedBody, "train.steps=0", "run.dir=start")
    train(Plain, SharedBody, "optimizer.phases={first: {freeze: body.*}, second: {freeze: head.*}}")
    start = stored(run="start")
    assert not any(torch.equal(tensor, start[name]) for name, tensor in stored().items())
    trained = {key.partition(".")[0] for key in stored("optimizer.safetensors")}
    assert trained == {"first/head", "second/body"}
    assert len(curve("train/first/loss")) == len(curve("train/second/loss")) == 5


def test_a_module_is_told_when_training_goes_on():
    class Caching(nn.Sequential):
        def train(self, mode=True):
            self.cache = None if mode else "filled"
            return super().train(mode)

    model = nn.Sequential(Caching(nn.Dropout(), nn.BatchNorm1d(2).eval()))
    with evaluation_mode(model):
        assert model[0].cache == "filled"
    assert model[0].cache is None
    assert [module.training for module in model.modules()] == [True, True, True, False]
