"""The heartbeat of a driver that has no workers, which shows that it is alive and lets `raytrain stop` reach it.

It is written to NAME.json in the run folder, and `stop` answers in NAME-stop. A driver that waits for workers has the
name `waiting`. One that has no attempt yet may still be refused the run, so its name is hidden, and its own.
"""

import contextlib
import fnmatch
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from raytrain.errors import InputError
from raytrain.periodic import Periodic
from raytrain.runs.attempts import STALE_SECONDS, Process
from raytrain.runs.folder import RunFolder
from raytrain.storage.records import DamagedError, Record

WAITING = "waiting"
_STARTING = ".starting-"
_SECONDS_BETWEEN_BEATS = 1.0


class DriverStatus(Record):
    """One heartbeat: which driver wrote it and when, and what that driver is waiting for."""

    launch: str
    driver: Process
    time: float
    text: str


def live_driver(run: RunFolder, name: str = WAITING) -> DriverStatus | None:
    """Returns the heartbeat of that name, unless it is stale or its driver is known to be dead."""
    with contextlib.suppress(DamagedError):
        status = DriverStatus.read(run.location / f"{name}.json")
        if status and time.time() - status.time < STALE_SECONDS and not status.driver.is_known_dead():
            return status
    return None


def starting_drivers(run: RunFolder) -> list[str]:
    """Returns the name of the heartbeat of each live driver that has no attempt yet."""
    files = fnmatch.filter(run.location.names(), f"{_STARTING}*.json")
    names = [file.removesuffix(".json") for file in files]
    return [name for name in names if live_driver(run, name)]


def request_stop(run: RunFolder, name: str) -> None:
    """Asks the driver behind a heartbeat to stop, if there is one."""
    if status := live_driver(run, name):
        (run.location / f"{name}-stop").write(status.launch.encode())


def withdraw_stop(run: RunFolder, name: str) -> None:
    """Removes a request that was written just as its driver left."""
    (run.location / f"{name}-stop").remove()


class DriverHeartbeat:
    """Writes the heartbeat while `text` is set, and looks for a request to stop. It leaves no file behind.

    It works from a thread of its own, so that the driver never waits for storage. A `starting` driver's heartbeat
    ends by itself once that driver has an attempt.
    """

    def __init__(
        self, run: RunFolder, launch: str, starting: bool = False, on_stop: Callable[[], None] = lambda: None
    ) -> None:
        self.text = "Starting..." if starting else None
        self.stop_requested = False
        name = f"{_STARTING}{launch}" if starting else WAITING
        self._file = run.location / f"{name}.json"
        self._stop_file = run.location / f"{name}-stop"
        self._run = run
        self._launch = launch
        self._starting = starting
        self._on_stop = on_stop
        self._is_posted = False
        self._next_beat = 0.0
        folders = Path(self._file.url).parents if self._file.is_local else ()
        self._new_folders = [folder for folder in folders if not os.path.exists(folder)]
        # It wakes more often than it writes, so that `status` soon sees workers come or go.
        self._thread = Periodic("driver-heartbeat", 0.1, self._update, finish=self._withdraw)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.close(timeout=10)  # A silent store must not hold up the command's end.

    def _update(self) -> None:
        text = self.text
        if not text:
            self._withdraw()
        elif not self._is_posted or time.monotonic() > self._next_beat:
            self._is_posted = True
            with contextlib.suppress(InputError):  # The command itself reports a folder that cannot be reached.
                self._beat(text)
            self._next_beat = time.monotonic() + _SECONDS_BETWEEN_BEATS

    def _beat(self, text: str) -> None:
        if self._starting and not self.stop_requested and self._run.attempts.owned_by(self._launch):
            self._thread.cancel()
            return
        status = DriverStatus(launch=self._launch, driver=Process.current(), time=time.time(), text=text)
        self._file.write(status.to_bytes())
        if not self.stop_requested and self._stop_file.read() == self._launch.encode():
            self.stop_requested = True
            self._on_stop()

    def _withdraw(self) -> None:
        if not self._is_posted:
            return
        self._is_posted = False
        with contextlib.suppress(InputError, OSError):
            self._file.remove()
            self._stop_file.remove()
            for folder in self._new_folders:
                folder.rmdir()
