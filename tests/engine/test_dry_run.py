"""The dry run before step 1 refuses what a restart would change, and leaves no trace in a sound run."""

import functools
import itertools

import numpy as np
import pytest
import torch
from torch import nn

import raytrain
from raytrain.engine import worker
from tests.support import oddities
from tests.support.oddities import Fit, Plain, config_of
from tests.support.ranks import train_on
from tests.support.runs import curve, saved_steps, warnings

CALLS = itertools.count()


class Counting(Fit):
    def __init__(self, model):
        super().__init__(model)
        self.calls = 0

    def distance(self, outputs, targets):
        self.calls += 1
        return super().distance(outputs, targets) * (2 if self.calls > 1000 else 1)


class Remembering(Fit):
    def __init__(self, model):
        super().__init__(model)
        self.seen = []

    def after_step(self, step):
        self.seen.append(step)


class Replaying(Remembering):
    def distance(self, outputs, targets):
        return super().distance(outputs, targets + len(self.seen))


class Unseeded(Fit):
    def distance(self, outputs, targets):
        return super().distance(outputs, targets + np.random.default_rng().random())


class CountingGlobally(Fit):
    def distance(self, outputs, targets):
        return super().distance(outputs, targets + next(CALLS))


class Annealed(Plain):
    def __init__(self):
        super().__init__()
        self.temperature = 1.0

    def bend(self, hidden):
        self.temperature *= 0.99
        return hidden / self.temperature


class OwnGenerator(Plain):
    def __init__(self):
        super().__init__()
        self.noise = torch.Generator().manual_seed(0)

    def bend(self, hidden):
        return hidden + torch.randn(4, generator=self.noise)


class Unsavable(Plain):
    def get_extra_state(self):
        return {"activation": nn.ReLU()}

    def set_extra_state(self, state):
        pass


@functools.cache
def the_one_model():
    return Plain()


@pytest.mark.parametrize(
    ("model", "task", "message"),
    [
        (Plain, Counting, r"would lose task.calls, which training changes. Return it from your task's state_dict"),
        (Plain, Replaying, "would lose task.seen, and change the weights"),
        (Annealed, Fit, "would lose model.temperature"),
        (OwnGenerator, Fit, "would lose model.noise"),
        (Plain, Unseeded, "The same step gave two different results"),
        (Plain, CountingGlobally, "keep no state in a global variable"),
    ],
)
def test_what_a_restart_would_change_is_refused_by_name_unless_the_run_is_inexact(model, task, message):
    with pytest.raises(raytrain.InputError, match=f"{message}.*train.exact=false"):
        raytrain.train(config_of(model, task))
    assert saved_steps() == []
    assert raytrain.train(config_of(model, task), "train.exact=false").state == "finished"


def test_every_rank_refuses_together():
    errors = train_on(2, config=config_of(Plain, Counting))
    assert ["would lose task.calls" in str(error) for error in errors] == [True, True]


def test_state_that_cannot_be_saved_is_refused_before_step_1():
    with pytest.raises(raytrain.InputError, match="_extra_state holds a ReLU at activation"):
        raytrain.train(config_of(Unsavable, Fit), "train.exact=false")
    assert curve("train/loss") == {}


def test_a_log_that_training_does_not_read_gets_a_warning():
    assert raytrain.train(config_of(Plain, Remembering)).state == "finished"
    assert "A restart loses task.seen. That matters if training reads it." in warnings()


def test_check_reports_the_same_fault():
    report = raytrain.check(config_of(Plain, Counting), quiet=True)
    assert (report["sound"], report["resumes_exactly"]) == (False, False)
    assert "would lose task.calls" in report["resume_problem"]


@pytest.mark.parametrize("model", [oddities.MemoryBank, the_one_model])
def test_a_run_has_the_weights_that_it_would_have_without_a_dry_run(monkeypatch, model):
    the_one_model.cache_clear()
    tried = raytrain.train(config_of(model, oddities.Baseline))
    the_one_model.cache_clear()
    monkeypatch.setattr(worker, "needs_dry_run", lambda _: False)
    assert raytrain.train(config_of(model, oddities.Baseline), "run.dir=untried").weights_sha256 == tried.weights_sha256


def test_a_run_that_has_only_saved_its_first_weights_is_tried_when_it_gets_steps():
    raytrain.train(config_of(Plain, Counting), "train.steps=0")
    with pytest.raises(raytrain.InputError, match="would lose task.calls"):
        raytrain.train(config_of(Plain, Counting))
