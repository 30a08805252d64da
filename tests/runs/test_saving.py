"""How often a run saves by default, and that no step waits for a store that is slow."""

import threading
import time
from functools import partial

import pytest

import raytrain
from raytrain.engine.checkpoint import backlog, pacing
from raytrain.engine.checkpoint.pacing import Pacer
from raytrain.engine.checkpoint.saver import Saver
from raytrain.engine.loop import Loop
from raytrain.runs.folder import RunFolder
from raytrain.runs.saving import PartWriter, WriteCost
from raytrain.storage.location import Location
from tests.support.ranks import finish_on
from tests.support.runs import LSTM, TRANSFORMER, curve, refusal, saved_steps, train
from tests.support.servers import wait_for

pytestmark = pytest.mark.usefixtures("corpus")
EVERY_KIND = {"checkpoint.every_steps": 2, "checkpoint.keep_every_steps": 9, "eval.every_steps": 4}


def hold_writes(patch, until=29, rank=0, slow_rank=0):
    """The slow rank writes nothing until that step is trained, or the run ends. Returns the steps that it commits."""
    trained = threading.Event()
    written = []
    step = Loop.step
    write = Location.write
    wait = Saver.wait

    def step_and_tell(loop):
        step(loop)
        if loop.progress.step == until:
            trained.set()

    def write_late(location, content):
        if rank == slow_rank and threading.current_thread() is not threading.main_thread():
            assert trained.wait(60), "A step has waited for the store."
        if location.name == "manifest.json" and "checkpoints" in location.url:
            written.append(int(location.parent.name.split("-")[1]))
        write(location, content)

    patch(Loop, "step", step_and_tell)
    patch(Saver, "wait", lambda saver: (trained.set(), wait(saver)))
    patch(Location, "write", write_late)
    return written


def hashes(run):
    return {each["step"]: each["weights_sha256"] for each in raytrain.verify(run)["checkpoints"]}


def test_no_kind_of_save_waits_for_the_store_and_the_same_checkpoints_are_left(monkeypatch):
    train(EVERY_KIND, "run.dir=quick")
    written = hold_writes(monkeypatch.setattr)
    train(EVERY_KIND, "checkpoint.every_seconds=0.001")
    assert len(written) < 15
    assert {9, 18, 27, 30} < hashes("run").keys()
    assert all(hashes("run")[step] == hashes("quick")[step] for step in (9, 18, 27, 30))
    assert curve("test/loss") == curve("test/loss", "quick")


def hold_writes_of(slow_rank, rank):
    hold_writes(setattr, rank=rank, slow_rank=slow_rank)


@pytest.mark.parametrize("slow_rank", [0, 1])
def test_a_sharded_run_waits_for_no_ranks_store(slow_rank):
    settings = [TRANSFORMER, EVERY_KIND, "train.shard_model=true"]
    train(*settings, "run.dir=quick")
    finish_on(2, *settings, setup=partial(hold_writes_of, slow_rank))
    assert hashes("run") == hashes("quick")


def test_a_best_that_a_waiting_save_names_is_written_too(monkeypatch):
    hold_writes(monkeypatch.setattr)
    train("checkpoint.every_steps=1", "checkpoint.keep_every_steps=10", "eval.every_steps=7", "checkpoint.keep=1")
    manifests = {str(name): manifest for name, manifest in RunFolder.open("run").checkpoints.committed()}
    assert manifests["step-00000030-attempt-0001"].best in manifests


def test_without_spare_memory_a_routine_save_is_put_off_and_a_permanent_one_is_not(monkeypatch):
    train("run.dir=quick", "train.steps=12")
    monkeypatch.setattr(backlog, "_spare_memory", lambda: 0)
    written = hold_writes(monkeypatch.setattr, until=12)
    train("checkpoint.every_steps=2", "checkpoint.keep_every_steps=12", "train.steps=13")
    assert written == [2, 12, 13]
    assert hashes("run")[12] == hashes("quick")[12]


def test_waiting_saves_are_written_while_a_step_stands_still(monkeypatch):
    hold_writes(monkeypatch.setattr, until=7)
    step = Loop.step

    def stand_still(loop):
        if loop.progress.step == 7:
            wait_for(lambda: raytrain.status("run").checkpoint_step == 6, "the third save")
        step(loop)

    monkeypatch.setattr(Loop, "step", stand_still)
    assert train("checkpoint.every_steps=2", "train.steps=8").checkpoint_step == 8


def test_a_stop_does_not_wait_behind_routine_saves(monkeypatch):
    written = hold_writes(monkeypatch.setattr, until=None)
    monkeypatch.setattr(Loop, "_should_stop", lambda loop: loop.progress.step == 6)
    assert train("checkpoint.every_steps=2").state == "stopped"
    assert written in ([2, 7], [7])


@pytest.mark.parametrize(
    ("pause", "write", "seconds"),
    [
        (0.001, WriteCost(0.01, 0.01), 5),
        (0.02, WriteCost(0.1, 0.05), 7),
        (2, WriteCost(30, 10), 1200),
        (0.001, WriteCost(3, 0.01), 30),
        (0.001, WriteCost(600, 0.01), 120),
    ],
)
def test_the_interval_is_what_one_percent_pays_for(pause, write, seconds):
    pacer = Pacer(0)
    for _ in range(2):
        pacer.observe(pause, write)
    pacer.observe(1000, write)
    assert pacer.seconds == pytest.approx(seconds)


def test_a_large_model_is_not_saved_early_just_to_time_it():
    assert Pacer(4 * 10**9).seconds > 120


def test_the_writers_own_processor_time_is_counted():
    def serialize():
        start = time.thread_time()
        while time.thread_time() - start < 0.05:
            pass
        return ()

    writer = PartWriter(None, None, 1)
    writer.commit = lambda: None
    writer.save(1, serialize)
    writer.wait()
    assert writer.pop_cost().processor_seconds >= 0.05
    assert writer.pop_cost() is None


def test_by_default_the_clock_saves_once_and_then_follows_the_cost(monkeypatch):
    monkeypatch.setattr(pacing, "_MIN_SECONDS", 0)
    monkeypatch.setattr(pacing, "_GUESSED_BYTES_PER_SECOND", 1e30)
    save = PartWriter.save
    monkeypatch.setattr(PartWriter, "save", lambda writer, *arguments: (save(writer, *arguments), writer.wait()))
    monkeypatch.setattr(PartWriter, "pop_cost", lambda writer: writer._cost and WriteCost(1, 100))
    train("checkpoint.keep=99", "train.steps=10", config={**LSTM, "checkpoint": {}})
    assert saved_steps() == [1, 10]


def test_a_wrong_interval_is_refused():
    assert "checkpoint.every_seconds should be auto, or a number" in refusal("checkpoint.every_seconds=often")
