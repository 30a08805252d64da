"""Sums a run up in one line of `raytrain list`. A command stores that as it ends, so that it costs one request."""

import contextlib
import json
from typing import Any

from raytrain.runs.attempts import State
from raytrain.runs.checkpoints import CheckpointName
from raytrain.runs.folder import SUMMARY_FILE, RunFolder, RunRecord
from raytrain.runs.status import read_status
from raytrain.storage.records import DamagedError, Record


class Score(Record):
    """A run's best validation."""

    metric: str
    mode: str
    value: float
    step: int


class Summary(Record):
    """Where a run stands, and its latest settings. It does not say where the run is, so that it can move with it."""

    state: State
    step: int
    best: Score | None
    created: float
    bytes: int
    config: dict[str, Any]

    @classmethod
    def of(cls, run: RunFolder, record: RunRecord) -> "Summary":
        status = read_status(run)
        newest = run.attempts.newest()
        return cls(
            state=status.state,
            step=status.step,
            best=best_score(run),
            created=record.created,
            bytes=run.location.total_size(),
            config=newest[1].config if newest else record.config,
        )

    @classmethod
    def stored_in(cls, run: RunFolder) -> "Summary | None":
        with contextlib.suppress(DamagedError):
            return cls.read(run.location / SUMMARY_FILE)
        return None


def store_summary(run: RunFolder, launch: str) -> None:
    """Stores the summary of a run that this command has ended. The next attempt removes it."""
    record = run.record()
    if record and (summary := Summary.of(run, record)).state != "running":
        (run.location / SUMMARY_FILE).write(summary.to_bytes())
        if not run.attempts.owned_by(launch):  # Another command has begun meanwhile.
            (run.location / SUMMARY_FILE).remove()


def best_score(run: RunFolder) -> Score | None:
    """Reads the best validation so far from the newest checkpoint's state."""
    name: CheckpointName | None = next((name for name, _ in run.checkpoints.committed()), None)
    content = (run.checkpoints.location(name) / "state.json").read() if name else None
    with contextlib.suppress(ValueError):
        state = json.loads(content or "{}")
        if best := state.get("closing_best") or state.get("best"):
            return Score.model_validate(best)
    return None
