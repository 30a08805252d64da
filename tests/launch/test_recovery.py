"""The driver's diagnosis of a worker group, on a clock that the test moves."""

import threading
from dataclasses import replace

import pytest

from raytrain.config.cluster import ClusterSettings
from raytrain.errors import InputError, TrainingError
from raytrain.launch.failures import WorkerFailure
from raytrain.launch.on_ray import recovery, timeouts
from raytrain.launch.on_ray.coordinator import ControllerStatus, GroupStatus, StartingWorker, WorkerStatus


def group_status(*workers, silent=(), **controller):
    statuses = {
        rank: WorkerStatus(1, rank, "id", f"node-{rank}", **{"step": 4, **fields})
        for rank, fields in enumerate(workers)
    }
    return GroupStatus(ControllerStatus(**controller), statuses, dict.fromkeys(statuses, 0) | dict(silent))


@pytest.fixture
def after(monkeypatch):
    """What a watchdog with a timeout of 10 s says when it has seen the same status for so long."""

    def verdict(seconds, seen):
        monkeypatch.setattr(recovery.time, "monotonic", lambda: 0)
        watchdog = recovery.HangWatchdog(10, str.upper)
        watchdog.check(seen)
        monkeypatch.setattr(recovery.time, "monotonic", lambda: seconds)
        fault = watchdog.check(seen)
        return fault.reason if fault else None

    return verdict


def test_the_worker_that_is_stuck_is_named_and_not_those_that_wait_for_it(after):
    stuck = group_status({}, {"activity": "working", "line": "loss (task.py:7)"}, {})
    assert after(9, stuck) is None
    assert after(12, stuck) == "Worker 1 on node-1 has been stuck for 10 s at step 5, in loss (task.py:7)."


def test_a_frozen_worker_is_named_even_in_a_save(after):
    assert after(0, group_status({"activity": "storing"}, {}, silent={0: 11})).startswith(
        "Worker 0 on node-0 has not answered"
    )


def test_waiting_for_storage_and_starting_up_are_not_hangs(after):
    assert after(10_000, group_status({"activity": "storing"}, {})) is None
    assert after(100, group_status({"step": None}, {"step": None})) is None
    assert after(400, group_status({"step": None}, {"step": None}))


def test_a_starting_worker_has_long_to_import_unless_it_falls_silent(after):
    def starting(silent):
        return replace(group_status(), starting={StartingWorker(1, 0, "node-0"): silent})

    assert after(250, starting(silent=25)) is None
    assert after(0, starting(silent=31)) == "A worker on NODE-0 has not answered for 30 s as it started."
    assert after(400, starting(silent=1)) == "The workers have not started in 300 s."


def test_an_error_is_retried_only_if_it_is_retryable_and_has_not_recurred_at_its_step():
    def failed(step, **flags):
        return group_status(
            {"failure": WorkerFailure("peer", in_collective=True)},
            {"failure": WorkerFailure("own", "E", step, **flags)},
        )

    restarts = recovery.Restarts(ClusterSettings())
    for step in (3, 8):
        assert f"raised E at step {step + 1}" in restarts.diagnose(failed(step, retryable=True), []).reason
    with pytest.raises(TrainingError, match="own"):
        restarts.diagnose(failed(3, retryable=True), [])
    with pytest.raises(InputError, match="own"):
        restarts.diagnose(failed(9, bad_input=True), [])


def test_a_failed_collective_is_blamed_on_a_worker_that_fell_silent_before_it():
    failed = {"failure": WorkerFailure("NCCL error", "DistBackendError", 4, in_collective=True, retryable=True)}
    restarts = recovery.Restarts(ClusterSettings())
    for _ in range(2):
        fault = restarts.diagnose(group_status(failed, {}, {}, silent={0: 1.3, 1: 0.2, 2: 1.6}), [])
        assert fault.reason == "Worker 2 on node-2 died at step 5."
    assert restarts.diagnose(group_status(failed, dead_ranks=(1,)), []).reason == "A worker died as it started."


def test_a_failed_collective_among_live_workers_keeps_its_text_and_ends_the_run_if_it_recurs():
    failed = {"failure": WorkerFailure("Cuda failure 35", "DistBackendError", 4, in_collective=True, retryable=True)}
    seen = group_status({}, failed, silent={0: 0.2, 1: 1.3})
    restarts = recovery.Restarts(ClusterSettings())
    assert restarts.diagnose(seen, []).reason.startswith("Cuda failure 35\nWorker 1 on node-1 raised DistBackendError")
    with pytest.raises(TrainingError, match="Cuda failure 35"):
        restarts.diagnose(seen, [])


def test_restarts_run_out():
    restarts = recovery.Restarts(ClusterSettings(max_restarts=1))
    fault = restarts.diagnose(group_status({}, {}, dead_ranks=(1,)), [])
    assert restarts.spend(fault) == "Worker 1 on node-1 died at step 5. Restart 1 of 1."
    with pytest.raises(TrainingError, match="node-1 died.*cluster.max_restarts=1"):
        restarts.spend(fault)


@pytest.mark.parametrize(
    ("controller", "hinted"),
    [
        ({"dead_ranks": (0,)}, True),
        ({"start_error": "ActorDiedError", "died_at_start": True}, True),
        ({"start_error": "OSError: the licence server died"}, False),
    ],
)
def test_only_the_death_of_a_worker_suggests_a_lack_of_memory(controller, hinted):
    restarts = recovery.Restarts(ClusterSettings(max_restarts=0))
    fault = restarts.diagnose(group_status({}, **controller), [])
    with pytest.raises(TrainingError) as caught:
        restarts.spend(fault)
    assert ("may have run out of memory" in str(caught.value)) == hinted


def test_workers_that_twice_fail_to_start_alike_end_the_run():
    restarts = recovery.Restarts(ClusterSettings())
    assert "did not start" in restarts.diagnose(group_status(start_error="no NCCL"), []).reason
    with pytest.raises(TrainingError, match="cannot start: no NCCL"):
        restarts.diagnose(group_status(start_error="no NCCL"), [])


@pytest.mark.parametrize(
    ("worker", "silent", "controller_silent", "fails"),
    [({}, 0, 500, False), ({}, 100, 1, False), ({}, 100, 500, True), ({"ending": "regrouped"}, 0, 500, True)],
)
def test_a_frozen_controller_fails_the_run_once_it_is_needed(monkeypatch, worker, silent, controller_silent, fails):
    seen = replace(group_status(worker, silent={0: silent}), controller_silent_seconds=controller_silent)
    watchdog = recovery.ControllerWatchdog()
    for now in (0, 30):
        monkeypatch.setattr(recovery.time, "monotonic", lambda now=now: now)
        watchdog.check(seen, aborting=False)
    monkeypatch.setattr(recovery.time, "monotonic", lambda: 61)
    if fails:
        with pytest.raises(TrainingError, match="controller has not answered for 500 s"):
            watchdog.check(seen, aborting=False)
    else:
        watchdog.check(seen, aborting=False)


def test_a_call_that_ray_never_answers_is_given_up_sooner_after_a_signal(monkeypatch):
    monkeypatch.setattr(timeouts, "_SHORT_TIMEOUT_SECONDS", 0.1)
    calls = timeouts.RayCalls()
    thawed = threading.Event()
    with calls.short_timeout_when(lambda: True):
        assert calls.with_timeout(abs)(-1) == 1
        with pytest.raises(TrainingError, match="Ray has not answered for 1 s"):
            calls.with_timeout(thawed.wait)()
        thawed.set()
