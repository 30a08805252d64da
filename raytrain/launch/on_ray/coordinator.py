"""The actor through which the driver commands Ray Train's controller and the workers, and they report back.

It holds nothing that a resume needs. It exists because it still works while storage is down.
"""

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from raytrain.launch.failures import WorkerFailure

if TYPE_CHECKING:
    from raytrain.runs.attempts import Ending

COORDINATOR_VARIABLE = "RAYTRAIN_IS_COORDINATOR"
"""Set in the coordinator's process on a private Ray, which then does not import Ray Train."""

Action = Literal["train", "stop", "regroup", "abort", "end"]
"""`stop` and `regroup` let the workers save. `abort` ends them at once, and `end` ends the controller too."""


@dataclass(frozen=True)
class Command:
    """What the driver wants the current worker group to do."""

    group: int = 0
    """Counts the worker groups that this driver has started."""
    action: Action = "train"
    num_workers: int = 0
    label_selector: dict[str, str] = field(default_factory=dict)
    reason: str | None = None
    """Why the group before this one ended."""
    wants_standbys: bool = False


@dataclass(frozen=True)
class StartingWorker:
    """The heartbeat of a worker that has not reached its function. The controller sends the first one for it."""

    group: int
    bundle: int
    node_id: str
    is_last: bool = False


@dataclass(frozen=True)
class WorkerStatus:
    """A worker's heartbeat, which says how far it has come and, in the last one, how it ended."""

    group: int
    rank: int
    node_id: str
    node: str
    step: int | None = None
    beats: int = 0
    """Grows whenever the training thread makes progress."""
    activity: str = "waiting"
    line: str = ""
    """The line of code that it is running, if it has made no progress of late."""
    ending: "Ending | Literal['regrouped'] | None" = None
    failure: WorkerFailure | None = None

    def __str__(self) -> str:
        return f"Worker {self.rank} on {self.node}"


@dataclass
class ControllerStatus:
    """The heartbeat of Ray Train's controller, which says what became of the last group that it started."""

    ended_group: int = 0
    """The last group whose workers are all gone."""
    dead_ranks: tuple[int, ...] = ()
    start_error: str | None = None
    died_at_start: bool = False
    """Whether that error is the death of a worker's process."""
    placement_timed_out: bool = False
    """Whether the resources that the driver had freed for the group were gone."""


@dataclass(frozen=True)
class GroupStatus:
    """The latest heartbeats of the controller and of each rank, and how long ago they came."""

    controller: ControllerStatus | None
    workers: dict[int, WorkerStatus]
    silent_seconds: dict[int, float]
    controller_silent_seconds: float = 0
    starting: dict[StartingWorker, float] = field(default_factory=dict)

    def node_ids(self, silent_for: float = 0) -> list[str]:
        """Returns the node of each worker, or of each that has been silent for so many seconds."""
        silence = [(worker.node_id, self.silent_seconds[rank]) for rank, worker in self.workers.items()]
        silence += [(worker.node_id, seconds) for worker, seconds in self.starting.items()]
        return [node_id for node_id, seconds in silence if seconds >= silent_for]


class Coordinator:
    """Keeps the driver's latest command and everyone else's latest heartbeat, and trades the one for the other."""

    def __init__(self) -> None:
        self._command = Command()
        self._controller: ControllerStatus | None = None
        self._controller_seen_at = time.monotonic()
        self._workers: dict[int, tuple[WorkerStatus, float]] = {}
        self._starting: dict[int, tuple[StartingWorker, float]] = {}

    def command(self) -> Command:
        return self._command

    def from_worker(self, status: WorkerStatus) -> Command:
        if status.group == self._command.group:
            self._workers[status.rank] = status, time.monotonic()
        return self._command

    def from_starting_workers(self, *workers: StartingWorker) -> None:
        for worker in workers:
            if worker.group == self._command.group:
                self._starting[worker.bundle] = worker, time.monotonic()

    def from_controller(self, status: ControllerStatus) -> Command:
        self._controller = status
        self._controller_seen_at = time.monotonic()
        return self._command

    def from_driver(self, command: Command) -> GroupStatus:
        if command.group != self._command.group:
            self._workers = {}
            self._starting = {}
        self._command = command
        workers = {rank: status for rank, (status, _) in sorted(self._workers.items())}
        now = time.monotonic()
        silent_seconds = {rank: now - seen_at for rank, (_, seen_at) in self._workers.items()}
        starting = {worker: now - seen_at for worker, seen_at in self._starting.values() if not worker.is_last}
        return GroupStatus(self._controller, workers, silent_seconds, now - self._controller_seen_at, starting)
