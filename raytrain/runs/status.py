"""Reads where a run stands from its folder alone."""

from typing import Any

from pydantic import BaseModel

from raytrain.runs.attempts import State
from raytrain.runs.checkpoints import CheckpointName, Rollback
from raytrain.runs.driver_heartbeat import live_driver
from raytrain.runs.folder import RunFolder


class Status(BaseModel):
    """Where a run stands. Its fields read as attributes or as keys: `status.step` is `status["step"]`."""

    run: str
    state: State = "lost"
    step: int = 0
    epoch: int = 0
    """The number of whole epochs done."""
    last_step: int | None = None
    seconds_left: float | None = None
    """While it trains, an estimate from its last half hour."""
    job_id: str | None = None
    checkpoint_step: int | None = None
    best_step: int | None = None
    attempts: int = 0
    workers: int | None = None
    weights_sha256: str | None = None
    """The digest of the latest checkpoint's model."""
    skipped_spikes: int = 0
    rollbacks: int = 0
    last_rollback: Rollback | None = None
    metrics: dict[str, float] = {}
    error: str | None = None
    waiting: str | None = None
    """What a running run is waiting for, while it has no workers."""

    def __getitem__(self, field: str) -> Any:
        return self.__dict__[field]


def read_status(run: RunFolder) -> Status:
    waiting = live_driver(run)  # First, since it is withdrawn only after the next attempt is claimed.
    attempts = run.attempts.all()
    status = Status(run=str(run), attempts=len(attempts))
    if newest := run.attempts.newest():
        attempt, record = newest
        status.state = attempt.state()
        status.workers = record.workers
        status.job_id = record.job_id
        if outcome := attempt.outcome():
            status.error = outcome.error
            if waiting and waiting.launch == record.launch:
                waiting = None  # That driver has ended the run, and is on its way out.
    if waiting:
        status.state = "running"
        status.waiting = waiting.text
        status.error = None
    for attempt in reversed(attempts):
        if heartbeat := attempt.heartbeat():
            status.step = heartbeat.step
            status.epoch = heartbeat.epoch
            status.metrics = heartbeat.metrics
            status.last_step = heartbeat.last_step
            status.seconds_left = heartbeat.seconds_left if status.state == "running" and not waiting else None
            status.skipped_spikes = int(heartbeat.metrics.get("train/skipped_spikes", 0))
            break
    if manifest := run.checkpoints.newest():
        status.checkpoint_step = manifest.step
        status.weights_sha256 = manifest.weights_sha256
        status.skipped_spikes = max(status.skipped_spikes, manifest.skipped_spikes)
        status.rollbacks = len(manifest.rollbacks)
        status.last_rollback = manifest.rollbacks[-1] if manifest.rollbacks else None
        if best := CheckpointName.parse(manifest.best or ""):
            status.best_step = best.step
        status.step, status.epoch = max((status.step, status.epoch), (manifest.step, manifest.epoch))
    return status


def final_status(status: Status) -> Status:
    """Returns what a command reports as it ends: a run that was stopped before its first attempt is not `lost`."""
    return status if status.attempts else Status(run=status.run, state="stopped")
