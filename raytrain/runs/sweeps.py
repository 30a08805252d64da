"""The folder of a sweep: `sweep.json`, and a run folder for each trial."""

import os
import time
from dataclasses import dataclass
from typing import Any, Literal

from raytrain.runs.code import CodeRecord
from raytrain.runs.folder import SWEEP_FILE, RunFolder
from raytrain.runs.summary import Score
from raytrain.storage.location import Location
from raytrain.storage.records import Record

PLOT_FILE = "sweep.png"
_TRIAL = "trial-"

TrialState = Literal["pending", "paused", "stopped early", "finished", "failed"]


class Result(Record):
    """How far a trial had come at one rung, and its best validation until then."""

    step: int
    score: Score


class Trial(Record):
    """One trial's settings and results."""

    number: int
    settings: dict[str, Any]
    state: TrialState = "pending"
    results: list[Result] = []
    """One for each rung that it has reached."""
    error: str | None = None

    @property
    def name(self) -> str:
        return f"{_TRIAL}{self.number:03d}"

    def rank_at(self, rung: int) -> tuple[float, int]:
        """Sorts the best first, and of equals the earlier."""
        score = self.results[rung].score
        return score.value if score.mode == "min" else -score.value, self.number


class SweepRecord(Record):
    """All that a sweep has drawn and learnt, so that the same command goes on with the same trials."""

    format: int = 1
    id: str
    created: float
    state: Literal["running", "stopped", "finished", "failed"] = "running"
    plan: dict[str, Any]
    """What decides the trials and their rungs, by dotted key."""
    config: dict[str, Any]
    """The settings of one trial, which stand for all in what they share."""
    code: CodeRecord
    fingerprints: dict[str, str] = {}
    """The prepared data of each trial that has any, by its name."""
    devices: int | None = None
    """What `cluster.workers=auto` would have taken at the first launch, which decides the slices."""
    trials: list[Trial] = []

    def ranking(self) -> list[Trial]:
        """Sorts the trials by how far they have come, and then by their scores there."""
        scored = [trial for trial in self.trials if trial.results and trial.state != "failed"]
        scored.sort(key=lambda trial: (-len(trial.results), trial.rank_at(-1)))
        return scored + [trial for trial in self.trials if not trial.results or trial.state == "failed"]

    @property
    def best(self) -> Trial | None:
        return next((trial for trial in self.ranking() if trial.state == "finished"), None)


@dataclass(frozen=True)
class SweepFolder:
    """The folder that holds a sweep. It need not exist yet."""

    location: Location

    @classmethod
    def find(cls, name: str | os.PathLike[str]) -> "SweepFolder | None":
        folder = cls(Location.of(name))
        return folder if folder.record() else None

    @classmethod
    def holding(cls, run: RunFolder) -> "SweepFolder | None":
        """Returns the sweep of which this run is a trial."""
        return cls.find(run.location.parent.url) if run.location.name.startswith(_TRIAL) else None

    def __str__(self) -> str:
        return str(self.location)

    def record(self) -> SweepRecord | None:
        return SweepRecord.read(self.location / SWEEP_FILE)

    def store(self, record: SweepRecord) -> None:
        (self.location / SWEEP_FILE).write(record.to_bytes())

    def run_of(self, trial: Trial) -> RunFolder:
        return RunFolder(self.location / trial.name)

    def parts(self) -> list[str]:
        """Lists what a sweep has written here. The record is last, so that one that is half set aside is known."""
        names = self.location.names()
        return [name for name in names if name.startswith(_TRIAL)] + [
            name for name in ("code", PLOT_FILE, SWEEP_FILE) if name in names
        ]

    def set_aside(self) -> Location:
        taken = (self.location / "earlier").names()
        target = self.location / "earlier" / f"{len(taken) + 1:02d}-{time.strftime('%Y%m%d-%H%M%S')}"
        for name in self.parts():
            (self.location / name).move(target / name)
        return target
