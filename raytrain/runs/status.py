"""Where a run stands, from its folder alone."""

from typing import Any

from pydantic import BaseModel

from raytrain.runs.attempts import State
from raytrain.runs.checkpoints import CheckpointName
from raytrain.runs.folder import RunFolder
from raytrain.runs.waiting import Waiting


class Status(BaseModel):
    """Fields read as attributes or as keys: `status.step` is `status["step"]`."""

    run: str
    state: State = "lost"
    step: int = 0
    epoch: int = 0
    """Whole epochs done."""
    checkpoint_step: int | None = None
    best_step: int | None = None
    attempts: int = 0
    workers: int | None = None
    weights_sha256: str | None = None
    """Of the latest checkpoint's model."""
    metrics: dict[str, float] = {}
    error: str | None = None
    waiting: str | None = None
    """What a running run is waiting for, while it has no workers."""

    def __getitem__(self, field: str) -> Any:
        return self.__dict__[field]


def read_status(run: RunFolder) -> Status:
    waiting = Waiting.of(run)  # First, since it is withdrawn only after the next attempt is claimed.
    attempts = run.attempts.all()
    status = Status(run=str(run), attempts=len(attempts))
    if newest := run.attempts.newest():
        attempt, record = newest
        status.state, status.workers = attempt.state(), record.workers
        status.error = outcome.error if (outcome := attempt.outcome()) else None
    if waiting and not (newest and newest[1].launch == waiting.launch and newest[0].outcome()):
        status.state, status.waiting, status.error = "running", waiting.text, None
    if beat := next(filter(None, (attempt.heartbeat() for attempt in reversed(attempts))), None):
        status.step, status.epoch, status.metrics = beat.step, beat.epoch, beat.metrics
    if manifest := run.checkpoints.newest():
        status.checkpoint_step, status.weights_sha256 = manifest.step, manifest.weights_sha256
        status.best_step = best.step if (best := CheckpointName.parse(manifest.best or "")) else None
        status.step, status.epoch = max((status.step, status.epoch), (manifest.step, manifest.epoch))
    return status
