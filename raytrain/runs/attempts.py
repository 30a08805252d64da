"""One attempt for each start of the workers. The newest owns the run."""

import contextlib
import time
from dataclasses import dataclass
from typing import Any, Literal

from raytrain.errors import StorageError, SupersededError, TrainingError
from raytrain.runs.code import CodeRecord
from raytrain.runs.processes import Process
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedError, Record

STALE_SECONDS = 60

Ending = Literal["finished", "stopped", "failed"]
State = Literal["running", "lost"] | Ending


class DataOrigin(Record):
    location: str
    stamp: str | None
    """A digest of the source files' names, sizes and times when they were prepared."""


class AttemptRecord(Record):
    launch: str
    """The same for every attempt that one command starts."""
    started: float
    driver: Process
    config: dict[str, Any]
    code: CodeRecord | None = None
    data: DataOrigin
    workers: int
    slice_size: int
    conditions: dict[str, Any]
    """What equal bits depend on."""
    versions: dict[str, str]


class Heartbeat(Record):
    time: float
    step: int
    epoch: int
    metrics: dict[str, float]


class Outcome(Record):
    state: Ending
    time: float
    error: str | None = None


@dataclass(frozen=True)
class Attempt:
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
        record, heartbeat = self.record(), self.heartbeat()
        if record is None or record.driver.is_known_dead():
            return "lost"
        return "lost" if time.time() - (heartbeat.time if heartbeat else record.started) > STALE_SECONDS else "running"

    def beat(self, heartbeat: Heartbeat) -> None:
        (self.location / "heartbeat.json").write(heartbeat.to_bytes())

    def end(self, state: Ending, error: str | None = None) -> None:
        """The first outcome stands."""
        file = self.location / "outcome.json"
        content = Outcome(state=state, time=time.time(), error=error).to_bytes()
        try:
            file.create(content)
        except StorageError:
            if not file.is_local:
                raise
            (self.location / "heartbeat.json").remove()  # On a full disk, this makes room to say why the run ended.
            file.create(content)

    def request_stop(self) -> None:
        (self.location / "stop").write(b"stop\n")

    def stop_requested(self) -> bool:
        return (self.location / "stop").read() is not None


@dataclass(frozen=True)
class Attempts:
    location: Location

    def all(self) -> list[Attempt]:
        numbers = sorted(int(name) for name in self.location.names() if name.isdecimal())
        return [self._numbered(number) for number in numbers]

    def newest(self) -> tuple[Attempt, AttemptRecord] | None:
        """The owner of the run. A folder without a record is a claim that was killed before it landed."""
        for attempt in reversed(self.all()):
            if record := attempt.record():
                return attempt, record
        return None

    def owned_by(self, launch: str) -> Attempt | None:
        """The newest attempt, if that command started it."""
        newest = self.newest()
        return newest[0] if newest and newest[1].launch == launch else None

    def is_superseded(self, launch: str) -> bool:
        """Whether that command has had an attempt, and another command has taken the run since."""
        return not self.owned_by(launch) and any(
            (record := attempt.record()) and record.launch == launch for attempt in self.all()
        )

    def claim(self, record: AttemptRecord) -> Attempt:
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
