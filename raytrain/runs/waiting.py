"""A driver's sign of life while it has no workers: as they start, and as it waits for nodes."""

import contextlib
import threading
import time
from collections.abc import Iterator

from raytrain.errors import StorageError
from raytrain.runs.attempts import STALE_SECONDS
from raytrain.runs.folder import RunFolder
from raytrain.runs.keeping_up import running_beside
from raytrain.runs.processes import Process
from raytrain.storage.records import DamagedError, Record

_FILE, _STOP_FILE = "waiting.json", "waiting-stop"
_SECONDS_BETWEEN = 1.0


class Waiting(Record):
    launch: str
    driver: Process
    time: float
    text: str

    @classmethod
    def of(cls, run: RunFolder) -> "Waiting | None":
        with contextlib.suppress(DamagedError):
            found = cls.read(run.location / _FILE)
            if found and time.time() - found.time < STALE_SECONDS and not found.driver.is_known_dead():
                return found
        return None

    def request_stop(self, run: RunFolder) -> None:
        (run.location / _STOP_FILE).write(self.launch.encode())


class WaitingNotice:
    """Kept up from a thread of its own, so that the driver never waits for storage."""

    def __init__(self, run: RunFolder, launch: str) -> None:
        self.text: str | None = None
        """None while workers are training."""
        self.stop_requested = False
        self._run, self._launch = run, launch
        self._posted = False

    @contextlib.contextmanager
    def kept_up(self) -> Iterator[None]:
        with running_beside(self._keep_up, "raytrain-waiting"):
            yield

    def _keep_up(self, closing: threading.Event) -> None:
        due = 0.0
        while not closing.wait(0.1):
            if time.monotonic() > due or self._posted != bool(self.text):
                self._update(self.text)
                due = time.monotonic() + _SECONDS_BETWEEN
        self._update(None)

    def _update(self, text: str | None) -> None:
        folder = self._run.location
        with contextlib.suppress(StorageError):
            if text:
                record = Waiting(launch=self._launch, driver=Process.current(), time=time.time(), text=text)
                self._posted = True
                (folder / _FILE).write(record.to_bytes())
                self.stop_requested |= (folder / _STOP_FILE).read() == self._launch.encode()
            elif self._posted:
                self._posted = False
                (folder / _FILE).remove()
                (folder / _STOP_FILE).remove()
