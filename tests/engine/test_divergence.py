"""Runs that mend themselves: `train.skip_spikes` and `train.rollbacks`."""

import json
import math
import re
import shutil
import statistics
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import raytrain
from raytrain.cli.output import print_status
from raytrain.engine import worker
from raytrain.engine.checkpoint.rollback import _admit, default_interval
from raytrain.engine.loop import Loop
from raytrain.engine.progress import LossHistory
from raytrain.engine.step.spikes import NormHistory
from raytrain.storage.location import Location
from tests.support.mlflow import history, only_run
from tests.support.poison import poisoned
from tests.support.ranks import KillAfter, die, finish_on, train_on
from tests.support.runs import cli, curve, entries, saved_steps, stored, train, warnings

SPIKES = "train.skip_spikes=6"
ROLLBACKS = "train.rollbacks=1"
RICH = {"optimizer.kind": "momentum", "optimizer.lr": 0.005, "optimizer.average": {"decay": 0.8}, "eval.every_steps": 7}


def spikes_in(norms, deviations=6):
    seen = NormHistory(deviations, torch.device("cpu"))
    found = []
    for index, norm in enumerate(norms):
        if norm > seen.limit():
            found.append(index)
        seen.add(torch.tensor(norm, dtype=torch.float64))
    return found


def noise(count):
    return (10 + torch.randn(count, generator=torch.Generator().manual_seed(0))).tolist()


def test_the_limit_is_that_many_standard_deviations_above_the_mean():
    norms = [2 * norm for norm in noise(400)]
    seen = NormHistory(4, torch.device("cpu"))
    for norm in norms:
        seen.add(torch.tensor(norm))
    expected = statistics.mean(norms[-128:]) + 4 * statistics.stdev(norms[-128:])
    assert float(seen.limit()) == pytest.approx(expected, rel=0.06)


@given(st.sets(st.integers(16, 199), max_size=15), st.floats(2, 30))
def test_no_spike_hides_another(places, exponent):
    norms = [10**exponent if index in places else norm for index, norm in enumerate(noise(200))]
    assert spikes_in(norms) == sorted(places)


@pytest.mark.parametrize("factor", [3, 1e9])
def test_a_lasting_change_of_level_is_accepted(factor):
    found = spikes_in(noise(150) + [factor * norm for norm in noise(150)])
    assert found[0] == 150
    assert len(found) <= 24


def test_norms_that_are_zero_or_not_finite_leave_no_trace():
    assert spikes_in([0.0] * 40 + [math.nan] * 40 + noise(20) + [100]) == [100]


@pytest.mark.parametrize(
    "settings",
    [{}, {"optimizer.kind": "torch.optim:SGD"}, {"train.shard_model": True}, {"train.precision": "fp16"}],
    ids=["fused", "own", "sharded", "fp16"],
)
def test_a_skipped_spike_leaves_the_weights_as_a_gradient_that_is_not_finite_does(settings):
    size = 10 if "train.precision" in settings else 1e4  # More would overflow.
    status = train(SPIKES, settings, "train.steps=44", "optimizer.lr=0.01", config=poisoned(size=size))
    assert (status.skipped_spikes, status.metrics["train/skipped_updates"]) == (2, 2)
    assert "step 37 is a spike" in warnings()
    assert curve("train/age")[40] == 1.5
    if "train.precision" in settings:
        assert status.metrics["train/loss_scale"] == 64
    else:
        plain = train(settings, "train.steps=44", "optimizer.lr=0.01", "run.dir=plain", config=poisoned(size=1e38))
        assert status.weights_sha256 == plain.weights_sha256


def test_each_phase_has_its_own_history():
    status = train(SPIKES, "train.steps=44", config=poisoned("TakingTurns"))
    assert status.skipped_spikes == 2
    assert status.metrics["valid/loss"] < 2


def test_the_history_survives_a_kill_and_a_resize_and_a_checkpoint_may_lack_it():
    config = poisoned()
    train("train.steps=8", config=config)
    shutil.copytree("run", "unbroken")
    unbroken = train(SPIKES, "train.steps=44", "run.dir=unbroken", config=config)
    train(SPIKES, "train.steps=37", config=config)
    resumed = finish_on(2, SPIKES, "train.steps=44", config=config)
    assert (resumed.skipped_spikes, resumed.weights_sha256) == (2, unbroken.weights_sha256)


def test_without_either_setting_the_error_names_both_and_the_clock_has_stopped_saving():
    with pytest.raises(raytrain.TrainingError, match="diverged.*train.skip_spikes.*train.rollbacks"):
        train("checkpoint.every_seconds=1e-9", config=poisoned())
    assert max(saved_steps()) < int(re.search(r"step (\d+) is not finite", warnings())[1])


@pytest.mark.parametrize(
    ("task", "cause"), [("Regression", "not finite"), ("Saturating", "stayed up"), ("TakingTurns", "not finite")]
)
def test_a_rollback_ends_near_the_clean_loss(task, cause):
    clean = train(ROLLBACKS, "run.dir=clean", "train.steps=160", config=poisoned(task, at=()))
    status = train(ROLLBACKS, "train.steps=160", config=poisoned(task))
    assert (clean.rollbacks, status.rollbacks, status.attempts, status.step) == (0, 1, 2, 160)
    assert cause in status.last_rollback.cause
    assert status.metrics["valid/loss"] == pytest.approx(clean.metrics["valid/loss"], rel=0.02)


def test_a_rollback_takes_the_whole_state_of_the_anchor_and_passes_over_the_batches_since():
    at_anchor = train(RICH, "train.steps=16", "run.dir=short", config=poisoned("Saturating"))
    status = train(RICH, ROLLBACKS, "train.steps=56", config=poisoned("Saturating"))
    assert (status.last_rollback.to_step, status.last_rollback.passed_over) == (16, ((0, 16), (1, 6)))
    assert status.weights_sha256 == at_anchor.weights_sha256
    for file in ("optimizer.safetensors", "average.safetensors"):
        torch.testing.assert_close(stored(file), stored(file, "short"), rtol=0, atol=0)
    assert not stored("carry.safetensors")
    assert status.best_step in saved_steps()
    assert status.best_step > 16


def test_watching_a_sound_run_changes_no_bit_and_keeps_few_checkpoints():
    watched = train(ROLLBACKS, "checkpoint.keep=1", "eval.splits=[]", config=poisoned(at=()))
    assert watched.weights_sha256 == train("run.dir=plain", config=poisoned(at=())).weights_sha256
    assert saved_steps() == [80, 96]


def test_the_steps_between_anchors_can_be_set():
    status = train(ROLLBACKS, "train.rollback_every_steps=8", config=poisoned("Saturating"))
    assert status.last_rollback.to_step == 24
    assert [default_interval(step) for step in (8, 511, 512, 5000, 10**6)] == [16, 16, 32, 256, 1024]


def die_at_write(folder, file, rank):
    write = Location.write

    def watched(location, content):
        if folder in location.url and location.name == file:
            die()
        write(location, content)

    Location.write = watched


def die_while_rolling_back(rank):
    worker.pass_over = lambda *_: die()


@pytest.mark.parametrize(("task", "sharded"), [("Regression", False), ("Saturating", True)])
def test_killed_and_resized_before_during_and_after_a_rollback_it_ends_with_one_hash(task, sharded):
    settings = [RICH, ROLLBACKS, {"train.shard_model": sharded}]
    config = poisoned(task, size=1e6)
    unbroken = train(*settings, "run.dir=unbroken", config=config)
    step = unbroken.last_rollback.step
    settings += ["checkpoint.every_steps=3", "checkpoint.keep=1"]
    kills = [
        (2, KillAfter(step - 2)),
        (1, die_while_rolling_back),
        (1, partial(die_at_write, f"step-{step:08d}", "manifest.json")),
        (2, KillAfter(step + 1)),
    ]
    for workers, kill in kills:
        assert train_on(workers, *settings, config=config, setup=kill) == [None] * workers
    status = train(*settings, config=config)
    assert (status.weights_sha256, status.last_rollback) == (unbroken.weights_sha256, unbroken.last_rollback)
    for name in ("train/loss", "valid/loss", "train/rollbacks"):
        assert repr(curve(name)) == repr(curve(name, "unbroken"))


@pytest.mark.clusters
def test_rays_workers_roll_back_by_themselves():
    config = poisoned("Saturating")
    Path("job.yaml").write_text(json.dumps(config))
    result = cli("train", "job.yaml", ROLLBACKS, "cluster.launcher=ray", "cluster.workers=2")
    assert result.returncode == 0, result.stderr
    status = raytrain.status("run")
    assert (status.workers, status.attempts, status.rollbacks) == (2, 2, 1)
    assert status.weights_sha256 == train(ROLLBACKS, "run.dir=alone", config=config).weights_sha256


@pytest.mark.parametrize("step", [16, 56])
def test_a_stop_at_an_anchor_or_at_a_rollback_changes_nothing(step, monkeypatch):
    config = poisoned("Saturating")
    unbroken = train(RICH, ROLLBACKS, "run.dir=unbroken", config=config)
    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_should_stop", lambda loop: loop.recorder is not None and loop.progress.step >= step - 1)
        assert train(RICH, ROLLBACKS, config=config).checkpoint_step == step
    assert train(RICH, ROLLBACKS, config=config).weights_sha256 == unbroken.weights_sha256


def test_when_the_rollbacks_are_used_up_the_error_gives_a_way_out_that_works():
    config = poisoned("Saturating", at=(37, 70))
    with pytest.raises(raytrain.TrainingError, match="used up train.rollbacks=1. Run it again with train.rollbacks=2"):
        train(ROLLBACKS, config=config)
    unbroken = train("train.rollbacks=2", "run.dir=unbroken", config=config)
    assert train("train.rollbacks=2", config=config).weights_sha256 == unbroken.weights_sha256
    assert unbroken.rollbacks == 2


def test_a_rollback_takes_no_reading_of_the_processor_that_is_too_short_to_see_it_work(monkeypatch):
    monkeypatch.setattr("raytrain.engine.monitoring.system._INTERVAL_SECONDS", math.inf)
    assert train(ROLLBACKS, config=poisoned("Saturating")).rollbacks == 1
    assert [entry.step for entry in entries() if entry.kind == "system"] == [1]


def test_a_damaged_anchor_is_named():
    config = poisoned("Saturating")
    train(ROLLBACKS, "train.steps=44", config=config)
    Path("run/checkpoints/step-00000016-attempt-0001/model.safetensors").write_bytes(b"")
    with pytest.raises(raytrain.TrainingError, match="cannot roll back: .*step-00000016.* does not match"):
        train(ROLLBACKS, config=config)


def test_a_fork_goes_back_to_its_own_start():
    train(ROLLBACKS, "train.steps=35", "run.dir=first", config=poisoned())
    assert train(ROLLBACKS, "init.source=first", "init.fork=true", config=poisoned()).last_rollback.to_step == 35


def test_the_diverged_model_is_freed_before_the_next_is_built(monkeypatch):
    models = []
    assemble = worker.assemble

    def assemble_alone(*arguments):
        assert not any(model() for model in models)
        training = assemble(*arguments)
        models.append(weakref.ref(training.state.model[0].weight))
        return training

    monkeypatch.setattr(worker, "assemble", assemble_alone)
    assert train(ROLLBACKS, config=poisoned()).rollbacks == 1


@pytest.mark.parametrize(
    ("losses", "high"),
    [
        ([9, 6, 5, 5, 5, 50, 50, 50], 3),
        ([9, 6, 5, 5, 5, math.nan, math.inf, 50], 3),
        ([9, 6, 5, 5, 5, 50, 50, 5], 0),
        ([2, *[0.001] * 9, 0.02, 0.02, 0.02], 0),
        ([1.03**window for window in range(100)], 0),
        ([-1, -3, -5, -5, -5, 4, 4, 4], 3),
        ([4, 5, 3, 4, 3, 5, 9, 9, 9], 0),
    ],
)
def test_only_a_loss_that_blows_up_and_stays_up_counts(losses, high):
    seen = LossHistory()
    for loss in losses:
        _admit(seen, loss, has_rivals=False)
    assert seen.high_in_a_row == high


def test_rival_phases_may_swing_far():
    seen = LossHistory()
    assert [_admit(seen, loss, has_rivals=True) for loss in (0.001, 0.002, 30, 1e5)] == [True, True, True, False]


def test_both_show_in_the_terminal_in_status_and_in_mlflow(mlflow_server, workspace, capsys):
    tracked = {"tracking.uri": mlflow_server, "tracking.experiment": workspace.name}
    status = train(SPIKES, ROLLBACKS, tracked, config=poisoned("Saturating", at=(12, 80)))
    shown = capsys.readouterr().err
    assert "Rollback 1 of 1 leaves out the batches of steps 1 to 32" in shown
    assert "step 80 is a spike" in shown
    print_status(status, as_json=False)
    print_status(status, as_json=True)
    *rows, as_json = capsys.readouterr().out.splitlines()
    assert any(row.startswith("rollbacks") and "from step 32 to step 0" in row for row in rows)
    assert (json.loads(as_json)["rollbacks"], json.loads(as_json)["skipped_spikes"]) == (1, 1)
    client, run = only_run(mlflow_server, workspace.name)
    assert (run.data.tags["raytrain.rollbacks"], run.data.metrics["train/skipped_spikes"]) == ("1", 1)
    assert run.data.tags["raytrain.attempt.0002"].startswith("Rolled back to the state of step 0")
    assert run.data.tags["raytrain.last_rollback"].startswith("from step 32 to step 0, since the loss rose")
    logged = [(entry.step, entry.metrics["train/loss"]) for entry in entries() if "train/loss" in entry.metrics]
    assert history(client, run, "train/loss") == logged
    assert history(client, run, "train/rollbacks")[-1] == (96, 1)
