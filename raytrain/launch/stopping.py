"""Stops a run wherever it stands: pending on a cluster, starting, waiting for workers or training."""

from collections.abc import Callable
from typing import Literal

from raytrain.errors import InputError, RaytrainError, StorageError
from raytrain.launch.remote.dashboard import Dashboard
from raytrain.periodic import ticks
from raytrain.runs.driver_heartbeat import WAITING, request_stop, starting_drivers, withdraw_stop
from raytrain.runs.folder import SWEEP_FILE, RunFolder
from raytrain.runs.status import Status, final_status, read_status

_PENDING = (
    "For a job that has not started, give --address its Ray dashboard, on KubeRay delete the RayJob, "
    "or on Slurm use scancel."
)

Stage = Literal["starting", "training"] | None


def stop_run(run: RunFolder, address: str | None, note: Callable[[str], None]) -> Status:
    jobs = _Jobs(run, address, note)
    # First, since a job may leave the queue while the run saves.
    jobs.stop(running_too=False)
    try:
        stage = _stop_drivers(run)
    except StorageError:
        jobs.stop(running_too=True)  # Its SIGTERM saves too.
        if not jobs.stopped:
            raise
        return final_status(Status(run=str(run)))
    if not stage:
        jobs.stop(running_too=True)
    status = read_status(run)
    if jobs.error and (address or not stage):
        raise InputError(f"A job for {run} may still be pending. {jobs.error}")
    if not stage and not jobs.stopped:
        _report_nothing_stopped(run, status, note)
    if stage == "training" and status.state == "lost":
        raise RaytrainError(f"{run} fell silent before it had stopped. See whether its command still runs.")
    return final_status(status)


def _stop_drivers(run: RunFolder) -> Stage:
    """Asks every driver of the run to stop until none is left. Returns how far they had come, if there were any."""
    stage: Stage = None
    asked: set[str] = set()
    for _ in ticks(0.25):
        # First, since a driver withdraws this heartbeat only after it has an attempt.
        starting = starting_drivers(run)
        if not starting and read_status(run).state != "running":
            break
        stage = stage or "starting"
        for name in (*starting, WAITING):
            request_stop(run, name)
            asked.add(name)
        if newest := run.attempts.newest():
            attempt, _record = newest
            if attempt.state() == "running":
                stage = "training"
                if not attempt.stop_requested():
                    attempt.request_stop()
    for name in asked:
        withdraw_stop(run, name)
    return stage


def _report_nothing_stopped(run: RunFolder, status: Status, note: Callable[[str], None]) -> None:
    if run.record() is None and (run.location / SWEEP_FILE).read():
        note(f"Nothing was stopped: no command runs the sweep {run}. {_PENDING}")
        return
    if run.record() is None:
        raise InputError(f"{run} has no run.json, and no command is starting a run there. {_PENDING}")
    message = f"Nothing was stopped: {run} is {status.state}, at step {status.step}. {_PENDING}"
    newest = run.attempts.newest()
    if status.state == "lost" and not (newest and newest[1].driver.is_known_dead()):  # It may only be silent.
        raise RaytrainError(message)
    note(message)


class _Jobs:
    """Stops the run's Ray jobs. It keeps an error for later, so that the run folder is tried in any case."""

    def __init__(self, run: RunFolder, address: str | None, note: Callable[[str], None]) -> None:
        self._run = run.location
        self._note = note
        self._dashboard = Dashboard(address) if address else Dashboard.of(self._run)
        self.stopped: set[str] = set()
        self.error: InputError | None = None

    def stop(self, running_too: bool) -> None:
        if self._dashboard is None or self.error:
            return
        try:
            for job_id in sorted(set(self._dashboard.stop_jobs(self._run, running_too)) - self.stopped):
                self.stopped.add(job_id)
                self._note(f"Stopped the job {job_id}.")
        except InputError as error:
            self.error = error
