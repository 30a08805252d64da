"""The same bits on any number of workers."""

import os
from functools import partial

import pytest

import raytrain
from raytrain.engine.distributed.group import Group
from tests.support.ranks import KillAfter, die, finish_on, train_on
from tests.support.runs import TRANSFORMER, curve, entries, stored, train, warnings
from tests.support.toys import toy, witnessed

pytestmark = pytest.mark.usefixtures("corpus")


def all_curves(run):
    names = {name for entry in entries(run) for name in entry.metrics if not name.startswith("speed/")}
    return {name: curve(name, run) for name in names}


@pytest.mark.parametrize(
    ("workers", "settings"),
    [(2, {}), (3, {}), (4, {}), (2, TRANSFORMER), (3, {"train.micro_batch_size": 4}), (2, {"train.precision": "bf16"})],
)
def test_weights_and_curves_do_not_depend_on_the_workers(workers, settings):
    alone = train(settings, "run.dir=alone", "log.every_steps=4")
    assert finish_on(workers, settings, "log.every_steps=4").weights_sha256 == alone.weights_sha256
    assert all_curves("run") == all_curves("alone")


def test_a_run_killed_in_an_open_metric_window_resumes_on_other_workers_with_the_same_curves():
    settings = {"log.every_steps": 4, "checkpoint.every_steps": 7}
    unbroken = train(settings, "run.dir=unbroken")
    assert train_on(2, settings, setup=KillAfter(17)) == [None, None]
    lost = raytrain.status("run")
    assert (lost.state, lost.checkpoint_step) == ("lost", 14)
    resumed = finish_on(3, settings)
    assert (resumed.weights_sha256, resumed.attempts, resumed.workers) == (unbroken.weights_sha256, 2, 3)
    assert all_curves("run") == all_curves("unbroken")
    assert warnings() == ""


def test_phases_buffers_and_unused_parameters_give_the_same_bits_and_count_steps_once():
    config = toy("Contest", "Rivals", samples=45)
    settings = {"train.batch_size": 19, "train.micro_batch_size": 4, "checkpoint.every_steps": 3}
    unbroken = train(settings, "run.dir=unbroken", config=config)
    train_on(2, settings, config=config, setup=KillAfter(7))
    assert finish_on(3, settings, config=config).weights_sha256 == unbroken.weights_sha256
    moments = stored("optimizer.safetensors")
    assert (moments["critic/critic.judge.3.bias/step"], moments["maker/maker.0.bias/step"]) == (50, 10)
    assert 10 < moments["critic/critic.rare.bias/step"] < 50
    assert "critic/critic.unused.bias/step" not in moments
    assert (unbroken.step, unbroken.epoch) == (10, 16)
    assert all_curves("run") == all_curves("unbroken")


def test_each_step_sees_the_same_global_batch_after_a_resize():
    """An epoch has four batches, so each number of workers meets the short last one and a new shuffle."""
    config = toy("Witness")
    settings = {"train.batch_size": 12, "train.micro_batch_size": 2}
    train(settings, "run.dir=unbroken", "train.steps=17", config=config)
    expected = witnessed()
    for workers, steps in ((2, 5), (1, 9), (3, 13), (5, 17)):
        finish_on(workers, settings, f"train.steps={steps}", config=config)
    assert witnessed() == expected
    draws = [draw for batch in expected for _, draw in batch]
    assert len(set(draws)) == len(draws) == 86


def test_an_unset_slice_size_is_fixed_at_the_first_launch():
    unset = {"train.micro_batch_size": None}
    finish_on(2, unset, "train.steps=10")
    assert train(unset).weights_sha256 == train("run.dir=four", "train.micro_batch_size=4").weights_sha256


def test_a_new_slice_size_keeps_each_rows_state_and_says_that_bits_will_differ():
    unbroken = train("model.dropout=0", "run.dir=unbroken", "train.steps=12")
    train("model.dropout=0", "train.steps=10")
    resumed = finish_on(2, "model.dropout=0", "train.steps=12", "train.micro_batch_size=5")
    assert resumed.metrics["train/loss"] == pytest.approx(unbroken.metrics["train/loss"], rel=1e-5)
    assert "train.micro_batch_size was 3 and is now 5" in warnings()


@pytest.mark.parametrize(("workers", "rows_per_shard"), [(2, 7), (3, 100)])
def test_ranks_with_unequal_data_all_finish(workers, rows_per_shard):
    config = toy("Shrinking", samples=11)
    settings = {"train.batch_size": 5, "train.micro_batch_size": 2, "data.shard_mb": rows_per_shard / 2**19}
    status = finish_on(workers, settings, config=config)
    assert status.metrics["valid/count"] == 11
    assert status.weights_sha256 == train(settings, "run.dir=alone", config=config).weights_sha256


@pytest.mark.parametrize("rank", [0, 1])
def test_an_error_on_one_rank_ends_them_all(rank):
    results = train_on(2, config=toy("Faulty", rank=rank))
    assert all(isinstance(result, raytrain.TrainingError) for result in results)
    assert "ZeroDivisionError: the task's own bug" in str(results[rank])
    assert raytrain.status("run").state == "failed"


def die_before(collective, rank):
    if rank == 1:
        setattr(Group, collective, lambda *_: die())


@pytest.mark.parametrize("collective", ["broadcast_files", "reduce_object", "any", "gather_tensors"])
def test_a_peer_that_dies_before_an_object_collective_is_lost_contact(collective):
    error, killed = train_on(2, "train.steps=1", "train.shard_optimizer=true", setup=partial(die_before, collective))
    assert killed is None
    assert str(error).startswith("Worker 0 lost contact with another worker:\n")


@pytest.mark.parametrize("workers", [1, 2])
def test_a_non_finite_gradient_changes_nothing_and_zeroes_the_carried_state(workers):
    config = toy("Poisoned", epochs=[0.2])
    settings = {"train.micro_batch_size": 2}
    before = finish_on(workers, settings, "train.steps=2", config=config)
    assert finish_on(workers, settings, "train.steps=3", config=config).weights_sha256 == before.weights_sha256
    assert finish_on(workers, settings, "train.steps=5", config=config).metrics["train/skipped_updates"] == 1
    assert curve("train/age") == {1: 1, 2: 2, 4: 1, 5: 2}


def test_too_many_non_finite_gradients_in_a_row_end_the_run():
    with pytest.raises(raytrain.TrainingError, match="diverged: 3 gradients in a row"):
        train("train.max_skipped=2", config=toy("Poisoned", epochs=[0.1, 0.3, 0.4, 0.5]))
    assert "up to step 6" in raytrain.status("run").error


def without_shared_memory_on_rank_one(rank):
    if rank == 1:
        os.environ["RAYTRAIN_SHARED_MEMORY"] = "0"


def test_workers_that_cannot_all_share_memory_give_one_workers_bits():
    settings = {"train.micro_batch_size": 1, "train.steps": 5}
    alone = train(settings, "run.dir=alone")
    assert finish_on(3, settings, setup=without_shared_memory_on_rank_one).weights_sha256 == alone.weights_sha256
