"""Stops a run wherever it stands: pending on a cluster, starting, waiting for workers or training."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Literal

from raytrain.errors import InputError, Interrupted, RaytrainError, StorageError
from raytrain.launch.interrupts import Interrupts
from raytrain.launch.remote.dashboard import Dashboard
from raytrain.runs.folder import RunFolder
from raytrain.runs.starting import Starting, StartingNotice
from raytrain.runs.status import Status, read_status
from raytrain.runs.waiting import Waiting

_PENDING = "For a job that has not started, give --address its Ray dashboard, or on KubeRay delete the RayJob."


@contextlib.contextmanager
def stoppable(run: RunFolder, launch: str, interrupts: Interrupts) -> Iterator[None]:
    """Until the command has an attempt, `raytrain stop` ends the block as Ctrl-C would, but as a success."""
    driver = threading.current_thread()

    def interrupt() -> None:
        if driver is not threading.main_thread():  # No signal reaches it, so it stops when its workers first ask.
            interrupts.signal = signal.SIGINT
        elif driver.ident and not interrupts.requested():
            signal.pthread_kill(driver.ident, signal.SIGINT)

    notice = StartingNotice(run, launch, interrupt)
    try:
        with notice.kept_up():
            yield
    except Interrupted:
        if not notice.stop_requested:
            raise
    if notice.stop_requested:
        interrupts.signal = None


def stop_run(run: RunFolder, address: str | None, note: Callable[[str], None]) -> Status:
    jobs = _Jobs(run, address, note)
    # First, since a job may leave the queue while the run saves.
    jobs.stop(running_too=False)
    try:
        reached = _stop_commands(run)
    except StorageError:
        jobs.stop(running_too=True)  # Its SIGTERM saves too.
        if not jobs.stopped:
            raise
        return Status(run=str(run), state="stopped")
    if not reached:
        jobs.stop(running_too=True)
    status = read_status(run)
    if jobs.problem and (address or not reached):
        raise InputError(f"A job for {run} may still be pending. {jobs.problem}")
    if not reached and not jobs.stopped:
        if run.record() is None:
            raise InputError(f"{run} has no run.json, and no command is starting a run there. {_PENDING}")
        outcome = f"Nothing was stopped: {run} is {status.state}, at step {status.step}. {_PENDING}"
        newest = run.attempts.newest()
        if status.state == "lost" and not (newest and newest[1].driver.is_known_dead()):  # It may only be silent.
            raise RaytrainError(outcome)
        note(outcome)
    if reached == "training" and status.state == "lost":
        raise RaytrainError(f"{run} fell silent before it had stopped. See whether its command still runs.")
    return status if status.attempts else Status(run=str(run), state="stopped")


def _stop_commands(run: RunFolder) -> Literal["starting", "training"] | None:
    """Returns how far the run had come, if any command was at work on it."""
    reached: Literal["starting", "training"] | None = None
    while True:
        # A command withdraws this sign only after it has given the next.
        starting = Starting.all_in(run)
        if not starting and read_status(run).state != "running":
            return reached
        reached = reached or "starting"
        for command in starting:
            command.request_stop(run)
        if waiting := Waiting.of(run):
            waiting.request_stop(run)
        if (newest := run.attempts.newest()) and newest[0].state() == "running":
            reached = "training"
            if not newest[0].stop_requested():
                newest[0].request_stop()
        time.sleep(0.25)


class _Jobs:
    """The run's jobs. A cluster that does not answer must not keep the run folder from being tried."""

    def __init__(self, run: RunFolder, address: str | None, note: Callable[[str], None]) -> None:
        self._run, self._note = run, note
        self._dashboard = Dashboard(address) if address else Dashboard.of(run.location)
        self.stopped: set[str] = set()
        self.problem: InputError | None = None

    def stop(self, running_too: bool) -> None:
        if self._dashboard is None or self.problem:
            return
        try:
            for job_id in sorted(set(self._dashboard.stop_jobs(self._run.location, running_too)) - self.stopped):
                self.stopped.add(job_id)
                self._note(f"Stopped the job {job_id}.")
        except InputError as error:
            self.problem = error
