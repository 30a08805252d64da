"""Records a run's attempts. Each start of the workers is one attempt, and the newest owns the run."""

import contextlib
import os
import socket
import time
from dataclasses import dataclass
from typing import Any, Literal

import psutil

from raytrain.errors import StorageError, SupersededError, TrainingError
from raytrain.runs.code import CodeRecord
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedError, Record

STALE_SECONDS = 60

Ending = Literal["finished", "stopped", "failed"]
State = Literal["running", "lost"] | Ending


class Process(Record):
    """Identifies a process, so that its death shows at once on its own machine."""

    machine: str
    pid: int

    @classmethod
    def current(cls) -> "Process":
        return cls(machine=_machine(), pid=os.getpid())

    def is_known_dead(self) -> bool:
        if self.machine != _machine():
            return False
        try:
            return psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True
        except psutil.Error:
            return False


def _machine() -> str:
    """Names this machine's space of process ids. Containers and cloned machines may share a host name."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        parts += [boot.read().strip(), os.readlink("/proc/self/ns/pid")]
    return " ".join(parts)


class DataOrigin(Record):
    """Where an attempt's prepared data lies, and which source files it was made from."""

    location: str
    stamp: str | None
    """A digest of the source files' names, sizes and times when they were prepared."""


class AttemptRecord(Record):
    """What an attempt was started with. It is written once, as `attempt.json`, which claims the attempt."""

    launch: str
    """The same for every attempt that one command starts."""
    started: float
    driver: Process
    job_id: str | None = None
    """The Ray job or the Slurm job that the command ran in."""
    config: dict[str, Any]
    code: CodeRecord | None = None
    data: DataOrigin
    workers: int
    slice_size: int
    conditions: dict[str, Any]
    """The settings and hardware that must be the same for a resume to give the same bits."""
    versions: dict[str, str]


class Heartbeat(Record):
    """How far an attempt has come. Rank 0 rewrites it every few seconds, which shows that the attempt is alive."""

    time: float
    step: int
    epoch: int
    metrics: dict[str, float]
    last_step: int | None = None
    seconds_left: float | None = None


class Outcome(Record):
    """How an attempt ended."""

    state: Ending
    time: float
    error: str | None = None


@dataclass(frozen=True)
class Attempt:
    """One attempt's folder, with its record, heartbeat, outcome and stop request."""

    location: Location

    @property
    def number(self) -> int:
        return int(self.location.name)

    def record(self) -> AttemptRecord | None:
        return AttemptRecord.read(self.location / "attempt.json")

    def heartbeat(self) -> Heartbeat | None:
        with contextlib.suppress(DamagedError):
            return Heartbeat.read(self.location / "heartbeat.json")
        return None

    def outcome(self) -> Outcome | None:
        with contextlib.suppress(DamagedError):
            return Outcome.read(self.location / "outcome.json")
        return None

    def state(self) -> State:
        if outcome := self.outcome():
            return outcome.state
        record = self.record()
        heartbeat = self.heartbeat()
        if record is None or record.driver.is_known_dead():
            return "lost"
        last_seen = heartbeat.time if heartbeat else record.started
        return "lost" if time.time() - last_seen > STALE_SECONDS else "running"

    def write_heartbeat(self, heartbeat: Heartbeat) -> None:
        (self.location / "heartbeat.json").write(heartbeat.to_bytes())

    def end(self, state: Ending, error: str | None = None) -> None:
        """Records the outcome, unless one is recorded already."""
        file = self.location / "outcome.json"
        content = Outcome(state=state, time=time.time(), error=error).to_bytes()
        try:
            file.create(content)
        except StorageError:
            if not file.is_local:
                raise
            (
                self.location / "heartbeat.json"
            ).remove()  # On a full disk, this frees the space to say why the run ended.
            file.create(content)

    def request_stop(self) -> None:
        (self.location / "stop").write(b"stop\n")

    def stop_requested(self) -> bool:
        return (self.location / "stop").read() is not None


@dataclass(frozen=True)
class Attempts:
    """A run's `attempts` folder, which decides who may write to the run."""

    location: Location

    def all(self) -> list[Attempt]:
        numbers = sorted(int(name) for name in self.location.names() if name.isdecimal())
        return [self._numbered(number) for number in numbers]

    def newest(self) -> tuple[Attempt, AttemptRecord] | None:
        """Returns the attempt that owns the run. A folder without a record is a claim that was killed halfway."""
        for attempt in reversed(self.all()):
            if record := attempt.record():
                return attempt, record
        return None

    def owned_by(self, launch: str) -> Attempt | None:
        """Returns the newest attempt, if that command started it."""
        if newest := self.newest():
            attempt, record = newest
            if record.launch == launch:
                return attempt
        return None

    def is_superseded(self, launch: str) -> bool:
        """Whether that command has had an attempt, and another command has taken the run since."""
        if self.owned_by(launch):
            return False
        return any(record and record.launch == launch for record in map(Attempt.record, self.all()))

    def claim(self, record: AttemptRecord) -> Attempt:
        """Takes the next number with an exclusive write, and tries again if another command got it first."""
        while True:
            if self.is_superseded(record.launch):
                raise self._superseded()
            taken = self.all()
            attempt = self._numbered(taken[-1].number + 1 if taken else 1)
            if (attempt.location / "attempt.json").create(record.to_bytes()):
                return attempt

    def require_owner(self, attempt: Attempt, launch: str) -> None:
        if self.owned_by(launch) == attempt:
            return
        if self.newest() is None:
            raise TrainingError(
                f"{self.location.parent} was deleted, moved or unmounted while it was being trained, so nothing can be "
                "saved. Put it back and run the same command, or name its new place in run.dir."
            )
        raise self._superseded()

    def _superseded(self) -> SupersededError:
        run = self.location.parent
        return SupersededError(f"A newer attempt has taken over {run}, so this one ends. See `raytrain status {run}`.")

    def _numbered(self, number: int) -> Attempt:
        return Attempt(self.location / f"{number:04d}")
