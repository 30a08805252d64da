"""A run that is broken and resumed does what an unbroken one does."""

import json
import os
import signal
from functools import partial
from pathlib import Path

import pytest
import torch

import raytrain
from raytrain.engine.evaluation import Evaluator
from raytrain.engine.loop import Loop
from tests.support.ranks import KillAfter, train_on
from tests.support.runs import TRANSFORMER, curve, saved_steps, stored, train, warnings
from tests.support.toys import toy, witnessed

pytestmark = pytest.mark.usefixtures("corpus")


def test_a_resume_in_a_later_epoch_uses_that_epochs_shuffle():
    config = toy("Witness")
    settings = {"train.epochs": 3, "checkpoint.every_steps": 4}
    train(settings, "run.dir=unbroken", config=config)
    expected = witnessed()
    for step in (13, 17):
        train_on(1, settings, config=config, setup=KillAfter(step))
    train(settings, config=config)
    assert witnessed() == expected
    seen = [row for ((rows, _),) in expected for row in rows]  # Each batch is one slice.
    epochs = [seen[:40], seen[40:80], seen[80:]]
    assert [sorted(rows) for rows in epochs] == [list(range(40))] * 3
    assert epochs[0] != epochs[1] != epochs[2]


@pytest.mark.parametrize("model", [{}, {"model.kind": "gru", "model.tied": True}, TRANSFORMER])
def test_a_resume_around_the_end_of_an_epoch_skips_nothing(model):
    unbroken = train(model, "run.dir=unbroken")
    for steps in (0, 1, 24, 25, 26, 30):
        status = train(model, f"train.steps={steps}")
        assert (status.step, status.epoch) == (steps, steps // 25)
    assert status.weights_sha256 == unbroken.weights_sha256
    assert curve("train/loss") == curve("train/loss", "unbroken")


def test_the_schedule_is_not_late_after_a_resume():
    schedule = {"optimizer.lr": 1, "optimizer.schedule": {"kind": "milestones", "warmup_steps": 5, "at_steps": [12]}}
    for steps in (4, 11, 12, 14):
        train(schedule, f"train.steps={steps}")
    assert list(curve("train/lr").values()) == pytest.approx([0.2, 0.4, 0.6, 0.8, *[1] * 8, 0.1, 0.1])


def test_a_new_limit_leaves_the_schedules_length_alone():
    schedule = {"optimizer.lr": 1, "optimizer.schedule": {"kind": "linear", "final_factor": 0.2}}
    train(schedule, "train.steps=4")
    train(schedule, "train.steps=6")
    assert list(curve("train/lr").values()) == pytest.approx([1, 0.8, 0.6, 0.4, 0.2, 0.2])


def test_the_run_ends_at_the_first_of_its_limits():
    assert train({"train.epochs": 1, "train.steps": 40}).step == 25
    assert train({"train.epochs": 2, "train.steps": 40}).step == 40


def test_the_best_score_is_remembered():
    config = toy("Scripted", scores=[1.0, 0.5, 0.8])
    train("eval.every_steps=1", "train.steps=2", config=config)
    assert train("eval.every_steps=1", "train.steps=3", config=config).best_step == 2


def test_a_nan_score_is_never_the_best():
    config = toy("Scripted", scores=["nan", 2.0, 1.0, "nan"])
    assert train("eval.every_steps=1", "train.steps=1", config=config).best_step is None
    assert train("eval.every_steps=1", "train.steps=4", config=config).best_step == 3


def test_the_mode_decides_which_way_is_better():
    config = toy("Scripted", scores=[1.0, 3.0, 2.0, 2.5])
    assert train("eval.every_steps=1", "eval.mode=max", "train.steps=3", config=config).best_step == 2
    assert train("eval.every_steps=1", "eval.mode=min", "train.steps=4", config=config).best_step == 4
    assert "the search for the best starts again" in warnings()


def test_keeping_the_best_does_not_delete_the_latest():
    config = toy("Scripted", scores=[1.0] * 10 + [2.0] * 20)
    train("eval.every_steps=10", "checkpoint.every_steps=10", "checkpoint.keep=1", "train.steps=30", config=config)
    assert saved_steps() == [10, 30]
    pointers = [json.loads(Path(f"run/{name}.json").read_text()) for name in ("best", "latest")]
    positions = [(pointer["step"], pointer["epoch"], pointer["batch"]) for pointer in pointers]
    assert positions == [(10, 1, 0), (30, 3, 0)]
    assert all(Path("run", pointer["folder"], "manifest.json").exists() for pointer in pointers)


def test_the_final_test_scores_the_best_checkpoint():
    status = train("eval.every_steps=10", "eval.mode=max")
    assert status.best_step == 10
    assert status.metrics["test/loss"] == raytrain.eval("run", checkpoint=10)["loss"]
    assert status.metrics["test/loss"] != raytrain.eval("run", checkpoint="latest")["loss"]


def test_the_validation_that_closes_a_run_does_not_steer_it_if_it_goes_on():
    config = toy("Scripted", scores=[9, 2, 1, 1.5, 9, 1.8, 9])
    settings = {"eval.every_steps": 2, "optimizer.schedule.kind": "plateau", "checkpoint.keep": 1}
    unbroken = train(settings, "run.dir=unbroken", "train.steps=7", config=config)
    assert train(settings, "train.steps=3", config=config).best_step == 3
    train(settings, "train.steps=5", config=config)
    resumed = train(settings, "train.steps=7", config=config)
    assert (resumed.best_step, resumed.weights_sha256) == (4, unbroken.weights_sha256)


def interrupt_the_second_validation(rank):
    original = Evaluator._score_slices
    calls = []

    def score_slices(*arguments):
        calls.append(None)
        if len(calls) == 3 and rank == 0:  # The first call is the dry run's.
            os.kill(os.getpid(), signal.SIGTERM)
            while True:
                yield True
        yield from original(*arguments)

    Evaluator._score_slices = score_slices


@pytest.mark.parametrize("workers", [1, 2])
def test_a_stop_during_validation_does_not_lose_its_decision(workers):
    config = toy("Scripted", scores=[9, 1, 9, 2, 9, 0.5, 9, 3])
    settings = {
        "eval.every_steps": 2,
        "optimizer.schedule.kind": "plateau",
        "train.steps": 8,
        "train.micro_batch_size": 4,
    }
    unbroken = train(settings, "run.dir=unbroken", config=config)
    train_on(workers, settings, config=config, setup=interrupt_the_second_validation)
    stopped = raytrain.status("run")
    assert (stopped.state, stopped.checkpoint_step, list(curve("valid/loss"))) == ("stopped", 4, [2])
    resumed = train(settings, config=config)
    assert list(curve("train/lr").values()) == [0.01] * 4 + [0.0025] * 4
    assert (resumed.best_step, resumed.weights_sha256) == (6, unbroken.weights_sha256)


@pytest.mark.parametrize("model", [{}, {"model.kind": "gru"}, TRANSFORMER])
def test_tied_weights_reload_tied(model):
    train(model, "model.tied=true", "train.steps=2")
    train(model, "model.tied=true", "train.steps=3")
    loaded = raytrain.load_model("run", "latest")
    assert loaded.output.weight is loaded.embedding.weight
    torch.testing.assert_close(loaded.state_dict(), stored(), rtol=0, atol=0)


def test_a_time_limit_saves_and_stops():
    stopped = train("train.max_seconds=0.3", "train.steps=1000000")
    assert (stopped.state, stopped.checkpoint_step or 0) == ("stopped", stopped.step)


def global_torch_state():
    return {
        "generator": torch.get_rng_state().tolist(),
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "fills memory": torch.utils.deterministic.fill_uninitialized_memory,
        "benchmarks": torch.backends.cudnn.benchmark,
    }


def test_training_takes_its_own_thread_count_and_leaves_the_callers_torch_as_it_was(monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)  # conftest.py sets 1, which a run would choose anyway.
    threads_in_steps = set()
    step = Loop.step

    def observed_step(loop):
        threads_in_steps.add(torch.get_num_threads())
        step(loop)

    monkeypatch.setattr(Loop, "step", observed_step)
    torch.manual_seed(1)
    before = global_torch_state()
    train()
    assert threads_in_steps == {1}
    train("run.dir=inexact", "train.exact=false", "train.steps=1")
    raytrain.generate("run", tokens=3)
    assert global_torch_state() == before
