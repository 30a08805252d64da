"""Opens and creates a run folder, and reads the record of its first launch."""

import os
import time
from dataclasses import dataclass
from typing import Any

from raytrain.errors import InputError
from raytrain.runs.attempts import Attempts
from raytrain.runs.checkpoints import Checkpoints
from raytrain.storage.location import Location
from raytrain.storage.records import Record

SUMMARY_FILE = "summary.json"
SWEEP_FILE = "sweep.json"
# run.json is last, so that a folder that is half set aside is still known as a run.
_PARTS = (
    "latest.json",
    "best.json",
    "checkpoints",
    "journal",
    "samples",
    "logs",
    "code",
    "frozen",
    "initial",
    "tensorboard",
    "attempts",
    "run.json",
)
_EARLIER = "earlier"

NamedFiles = dict[str, dict[str, str]]
"""For each setting that names a Dataset's files or the first weights, the digests of files there."""


class RunRecord(Record):
    """A run's identity and the inputs that it began on. It is written once, as `run.json`."""

    format: int = 1
    id: str
    created: float
    config: dict[str, Any]
    fingerprint: str
    schedule_steps: int
    """The run's length at its first launch. Schedules keep it when the limit changes."""
    folder: str | None = None
    """Where it was first launched, which is where its relative paths start."""
    config_file: str | None = None
    """The config's path from that folder, or a shipped config's name."""
    reader_version: int = 2
    """The version of the readers that made its rows. Another may make other rows of the same files."""
    named_files: NamedFiles = {}


@dataclass(frozen=True)
class RunFolder:
    """The folder that holds everything of one run. It need not exist yet."""

    location: Location

    @classmethod
    def open(cls, name: str | os.PathLike[str]) -> "RunFolder":
        """Opens an existing run, and refuses any other folder."""
        run = cls(Location.of(name))
        if run.record() is None:
            if (run.location / SWEEP_FILE).info():
                raise InputError(f"{run} holds a sweep. Name one of its trials, as in {run}/trial-001.")
            raise InputError(f"{run} is not a run folder: it has no run.json. Name the run.dir of a training run.")
        return run

    def __str__(self) -> str:
        return str(self.location)

    @property
    def attempts(self) -> Attempts:
        return Attempts(self.location / "attempts")

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.location)

    def record(self) -> RunRecord | None:
        return RunRecord.read(self.location / "run.json")

    def parts(self) -> list[str]:
        """Lists the files and folders here that have a name that a run uses."""
        present = self.location.names()
        return [name for name in _PARTS if name in present]

    def create(self, record: RunRecord) -> None:
        if not (self.location / "run.json").create(record.to_bytes()):
            raise InputError(f"Another command has just started a run in {self}. Use another run.dir.")

    def set_aside(self) -> Location:
        """Moves the run into a folder under `earlier/`, where it still opens."""
        taken = (self.location / _EARLIER).names()
        target = self.location / _EARLIER / f"{len(taken) + 1:02d}-{time.strftime('%Y%m%d-%H%M%S')}"
        (self.location / SUMMARY_FILE).remove()
        for name in self.parts():
            (self.location / name).move(target / name)
        return target
