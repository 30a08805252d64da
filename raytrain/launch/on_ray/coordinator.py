"""The actor where the driver, Ray Train's controller and the workers leave word for each other.

It carries nothing that a resume needs. It exists because it still works while storage is down.
"""

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from raytrain.launch.failures import WorkerFailure

if TYPE_CHECKING:
    from raytrain.runs.attempts import Ending

BOARD_VARIABLE = "RAYTRAIN_IS_BOARD"
"""Set in the board's process on a private Ray, which then does not import Ray Train."""

Action = Literal["train", "stop", "regroup", "abort", "end"]


@dataclass(frozen=True)
class Command:
    """`stop` and `regroup` let the workers save. `abort` ends them at once, and `end` ends the controller too."""

    group: int = 0
    """Counts the groups of workers that this command has started."""
    action: Action = "train"
    size: int = 0
    selector: dict[str, str] = field(default_factory=dict)
    reason: str | None = None


@dataclass(frozen=True)
class WorkerStatus:
    group: int
    rank: int
    node_id: str
    node: str
    step: int | None = None
    beats: int = 0
    activity: str = "waiting"
    place: str = ""
    """The line that it is running."""
    ending: "Ending | Literal['regrouped'] | None" = None
    failure: WorkerFailure | None = None

    def __str__(self) -> str:
        return f"Worker {self.rank} on {self.node}"


@dataclass(frozen=True)
class ControllerNote:
    ended: int = 0
    """The last group whose workers are all gone."""
    dead_ranks: tuple[int, ...] = ()
    start_problem: str | None = None
    lost_room: bool = False


@dataclass(frozen=True)
class GroupStatus:
    controller: ControllerNote | None
    workers: dict[int, WorkerStatus]
    silent_seconds: dict[int, float]
    controller_silent_seconds: float = 0


class Coordinator:
    def __init__(self) -> None:
        self._orders = Command()
        self._controller: ControllerNote | None = None
        self._controller_at = time.monotonic()
        self._workers: dict[int, tuple[WorkerStatus, float]] = {}

    def orders(self) -> Command:
        return self._orders

    def from_worker(self, note: WorkerStatus) -> Command:
        if note.group == self._orders.group:
            self._workers[note.rank] = note, time.monotonic()
        return self._orders

    def from_controller(self, note: ControllerNote) -> Command:
        self._controller = note
        self._controller_at = time.monotonic()
        return self._orders

    def from_driver(self, orders: Command) -> GroupStatus:
        if orders.group != self._orders.group:
            self._workers = {}
        self._orders = orders
        notes = {rank: note for rank, (note, _) in sorted(self._workers.items())}
        now = time.monotonic()
        silences = {rank: now - at for rank, (_, at) in self._workers.items()}
        return GroupStatus(self._controller, notes, silences, now - self._controller_at)
