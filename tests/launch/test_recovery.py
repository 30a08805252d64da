"""The driver's judgement of a group of workers, on a clock that the test moves."""

import threading
from dataclasses import replace

import pytest

from raytrain.config.cluster import ClusterSettings
from raytrain.errors import InputError, TrainingError
from raytrain.launch.failures import WorkerFailure
from raytrain.launch.on_ray import answers, recovery
from raytrain.launch.on_ray.coordinator import ControllerNote, GroupStatus, WorkerStatus


def news(*workers, silent=(), **controller):
    notes = {
        rank: WorkerStatus(1, rank, "id", f"node-{rank}", **{"step": 4, **each}) for rank, each in enumerate(workers)
    }
    return GroupStatus(ControllerNote(**controller), notes, dict.fromkeys(notes, 0) | dict(silent))


@pytest.fixture
def after(monkeypatch):
    """What a watch with a limit of 10 s says when it has seen the same news for so long."""

    def verdict(seconds, seen):
        monkeypatch.setattr(recovery.time, "monotonic", lambda: 0)
        (watch := recovery.HangWatch(10)).hang(seen)
        monkeypatch.setattr(recovery.time, "monotonic", lambda: seconds)
        return watch.hang(seen)

    return verdict


def test_the_worker_that_is_stuck_is_named_and_not_those_that_wait_for_it(after):
    stuck = news({}, {"activity": "working", "place": "loss (task.py:7)"}, {})
    assert after(9, stuck) is None
    assert after(12, stuck) == "Worker 1 on node-1 has been stuck for 10 s at step 5, in loss (task.py:7)."


def test_a_frozen_worker_is_named_even_in_a_save(after):
    assert after(0, news({"activity": "storing"}, {}, silent={0: 11})).startswith("Worker 0 on node-0 has not answered")


def test_waiting_for_storage_and_starting_up_are_not_hangs(after):
    assert after(10_000, news({"activity": "storing"}, {})) is None
    assert after(100, news({"step": None}, {"step": None})) is None
    assert after(400, news({"step": None}, {"step": None}))


def test_an_error_is_retried_only_if_it_may_pass_and_has_not_recurred_at_its_step():
    def failed(step, **flags):
        return news(
            {"failure": WorkerFailure("peer", in_collective=True)},
            {"failure": WorkerFailure("own", "E", step, **flags)},
        )

    restarts = recovery.Restarts(ClusterSettings())
    for step in (3, 8):
        assert f"raised E at step {step + 1}" in restarts.after_failure(failed(step, retryable=True), [])
    with pytest.raises(TrainingError, match="own"):
        restarts.after_failure(failed(3, retryable=True), [])
    with pytest.raises(InputError, match="own"):
        restarts.after_failure(failed(9, bad_input=True), [])


def test_a_failed_collective_is_blamed_on_a_worker_that_fell_silent_before_it():
    failed = {"failure": WorkerFailure("NCCL error", "DistBackendError", 4, in_collective=True, retryable=True)}
    restarts = recovery.Restarts(ClusterSettings())
    for _ in range(2):
        reason = restarts.after_failure(news(failed, {}, {}, silent={0: 1.3, 1: 0.2, 2: 1.6}), [])
        assert reason == "Worker 2 on node-2 died at step 5."
    assert restarts.after_failure(news(failed, dead_ranks=(1,)), []) == "A worker died as it started."


def test_a_failed_collective_among_live_workers_keeps_its_text_and_ends_the_run_if_it_recurs():
    failed = {"failure": WorkerFailure("Cuda failure 35", "DistBackendError", 4, in_collective=True, retryable=True)}
    seen, restarts = news({}, failed, silent={0: 0.2, 1: 1.3}), recovery.Restarts(ClusterSettings())
    assert restarts.after_failure(seen, []).startswith("Cuda failure 35\nWorker 1 on node-1 raised DistBackendError")
    with pytest.raises(TrainingError, match="Cuda failure 35"):
        restarts.after_failure(seen, [])


def test_restarts_run_out():
    restarts = recovery.Restarts(ClusterSettings(max_restarts=1))
    reason = restarts.after_failure(news({}, {}, dead_ranks=(1,)), [])
    assert restarts.spend(reason) == "Worker 1 on node-1 died at step 5. Restart 1 of 1."
    with pytest.raises(TrainingError, match="node-1 died.*cluster.max_restarts=1"):
        restarts.spend(reason)


def test_workers_that_twice_fail_to_start_alike_end_the_run():
    restarts = recovery.Restarts(ClusterSettings())
    assert "did not start" in restarts.after_failure(news(start_problem="no NCCL"), [])
    with pytest.raises(TrainingError, match="cannot start: no NCCL"):
        restarts.after_failure(news(start_problem="no NCCL"), [])


@pytest.mark.parametrize(
    ("worker", "silent", "controller_silent", "fails"),
    [({}, 0, 500, False), ({}, 100, 1, False), ({}, 100, 500, True), ({"ending": "regrouped"}, 0, 500, True)],
)
def test_a_frozen_controller_fails_the_run_once_it_is_needed(monkeypatch, worker, silent, controller_silent, fails):
    seen = replace(news(worker, silent={0: silent}), controller_silent_seconds=controller_silent)
    watch = recovery.ControllerWatch()
    for now in (0, 30):
        monkeypatch.setattr(recovery.time, "monotonic", lambda now=now: now)
        watch.require_answer(seen, aborting=False)
    monkeypatch.setattr(recovery.time, "monotonic", lambda: 61)
    if fails:
        with pytest.raises(TrainingError, match="controller has not answered for 500 s"):
            watch.require_answer(seen, aborting=False)
    else:
        watch.require_answer(seen, aborting=False)


def test_a_call_that_ray_never_answers_is_given_up_sooner_after_a_signal(monkeypatch):
    monkeypatch.setattr(answers, "_HURRIED_SECONDS", 0.1)
    calls, thawed = answers.Answers(), threading.Event()
    with calls.hurried_when(lambda: True):
        assert calls.awaited(abs)(-1) == 1
        with pytest.raises(TrainingError, match="Ray has not answered for 1 s"):
            calls.awaited(thawed.wait)()
        thawed.set()
