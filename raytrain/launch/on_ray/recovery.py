"""Diagnoses a worker group: whether it hangs, why it ended, and whether to start another."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from raytrain.config.cluster import ClusterSettings
from raytrain.errors import TrainingError
from raytrain.launch.failures import WorkerFailure
from raytrain.launch.on_ray.coordinator import GroupStatus, WorkerStatus
from raytrain.launch.on_ray.timeouts import TIMEOUT_SECONDS, RayTimeoutError

# Importing, building and loading take this long on a slow machine, however quick the steps are.
START_SECONDS = 300
# A worker that is saving still sends heartbeats, however long it takes.
SILENT_SECONDS = 10
# One that imports Ray, or loads a large library, sends none meanwhile.
_SILENT_SECONDS_AT_START = 30
_RESUMES = "The same command resumes from the last checkpoint."


@dataclass(frozen=True)
class Fault:
    """Why a worker group has to be replaced."""

    reason: str
    worker_died: bool = False


class HangWatchdog:
    """Notices a worker that sends no heartbeat, and a group whose heartbeats show no progress."""

    def __init__(self, timeout: float, node_name: Callable[[str], str]) -> None:
        self._timeout = timeout
        self._node_name = node_name
        self._beats: dict[int, int] = {}
        self._progressed_at = time.monotonic()

    def check(self, status: GroupStatus) -> Fault | None:
        """Names the workers that have held up the others for too long."""
        workers = list(status.workers.values())
        have_begun = not status.starting and all(worker.step is not None for worker in workers)
        if fault := self._silence(status, max(self._timeout, 0 if have_begun else _SILENT_SECONDS_AT_START)):
            return fault
        timeout = self._timeout if have_begun else max(self._timeout, START_SECONDS)
        beats = {worker.rank: worker.beats for worker in workers}
        # Storage has a timeout of its own.
        is_storing = any(worker.activity == "storing" for worker in workers)
        if beats != self._beats or is_storing or not (workers or status.starting):
            self._beats = beats
            self._progressed_at = time.monotonic()
        # The extra second lets a frozen worker, which fell silent at about the same time, be named as that.
        if time.monotonic() - self._progressed_at <= timeout + 1:
            return None
        if not workers:
            return Fault(f"The workers have not started in {timeout:g} s.")
        stuck = [worker for worker in workers if worker.activity == "working"] or workers
        return Fault(f"{_names(stuck)} has been stuck for {timeout:g} s{_at(stuck[0].step)}, in {stuck[0].line}.")

    def _silence(self, status: GroupStatus, timeout: float) -> Fault | None:
        for starting, seconds in status.starting.items():
            if seconds > timeout:
                node = self._node_name(starting.node_id)
                return Fault(f"A worker on {node} has not answered for {timeout:g} s as it started.")
        workers = status.workers.values()
        if silent := [each for each in workers if status.silent_seconds[each.rank] > timeout and not each.ending]:
            return Fault(f"{_names(silent)} has not answered for {timeout:g} s{_at(silent[0].step)}.")
        return None


class ControllerWatchdog:
    """Notices that Ray Train's controller is frozen, which matters only once workers must be ended or replaced."""

    def __init__(self) -> None:
        self._needed_since: float | None = None

    def check(self, status: GroupStatus, aborting: bool) -> None:
        """Raises if the controller is needed, and has been silent for too long."""
        has_left = any(worker.ending or worker.failure for worker in status.workers.values())
        if not (aborting or has_left or has_silent_worker(status)):
            self._needed_since = None
        elif self._needed_since is None:
            self._needed_since = time.monotonic()
        # It is silent as it starts the workers too, so that time does not count.
        elif min(status.controller_silent_seconds, time.monotonic() - self._needed_since) > TIMEOUT_SECONDS:
            raise_worker_failure(status)
            raise RayTimeoutError("Ray Train's controller", status.controller_silent_seconds)


class Restarts:
    """Decides whether a failed group is worth replacing, within `cluster.max_restarts`."""

    def __init__(self, cluster: ClusterSettings) -> None:
        self._limit = cluster.max_restarts
        self._used = 0
        self._seen: set[object] = set()

    def diagnose(self, status: GroupStatus, lost_nodes: list[str]) -> Fault:
        """Says why the group ended. Raises if another would end in the same way."""
        controller = status.controller
        assert controller is not None
        for worker in status.workers.values():
            if worker.failure and not worker.failure.in_collective:
                return Fault(self._retry_or_raise(worker, worker.failure))
        if lost_nodes:
            return loss_of(lost_nodes)
        if error := controller.start_error:
            if self._recurs(error.rpartition("\n")[2]):  # Ray's earlier lines may hold process ids.
                raise TrainingError(f"The workers cannot start: {error}\nRay's log has more. {_RESUMES}")
            return Fault(f"The workers did not start: {error}", controller.died_at_start)
        if dead := [worker for worker in status.workers.values() if worker.rank in controller.dead_ranks]:
            return Fault(f"{_names(dead)} died{_at(dead[0].step)}.", worker_died=True)
        if controller.dead_ranks or not status.workers:
            return Fault("A worker died as it started.", worker_died=True)
        # The others may notice a death before Ray does, so the first worker to fall silent is the cause.
        first = max(status.workers.values(), key=lambda worker: status.silent_seconds[worker.rank])
        if first.failure:
            return Fault(f"{first.failure.message}\n{self._retry_or_raise(first, first.failure)}")
        return Fault(f"{first} died{_at(first.step)}.", worker_died=True)

    def spend(self, fault: Fault) -> str:
        """Counts a restart and returns its announcement. Raises if none is left."""
        if self._used == self._limit:
            hint = " It may have run out of memory." if fault.worker_died else ""
            raise TrainingError(
                f"{fault.reason}{hint} cluster.max_restarts={self._limit} allows no more restarts. {_RESUMES}"
            )
        self._used += 1
        return f"{fault.reason} Restart {self._used} of {self._limit}."

    def _retry_or_raise(self, worker: WorkerStatus, failure: WorkerFailure) -> str:
        if not failure.retryable or self._recurs((failure.kind, failure.step)) or self._used == self._limit:
            raise failure.as_error()
        return f"{worker} raised {failure.kind}{_at(failure.step)}. If it recurs there, the run fails with it."

    def _recurs(self, signature: object) -> bool:
        seen = signature in self._seen
        self._seen.add(signature)
        return seen


def loss_of(nodes: list[str]) -> Fault:
    return Fault(f"Lost the {'nodes' if len(nodes) > 1 else 'node'} {', '.join(nodes)}.")


def has_silent_worker(status: GroupStatus) -> bool:
    return any(seconds > SILENT_SECONDS for seconds in status.silent_seconds.values())


def raise_worker_failure(status: GroupStatus) -> None:
    """Raises the first error of a worker that another worker's end would not explain, if there is one."""
    for worker in status.workers.values():
        if worker.failure and not worker.failure.in_collective:
            raise worker.failure.as_error()


def _names(workers: list[WorkerStatus]) -> str:
    return f"{workers[0]}, like {len(workers) - 1} more," if len(workers) > 1 else str(workers[0])


def _at(step: int | None) -> str:
    return "" if step is None else f" at step {step + 1}"
