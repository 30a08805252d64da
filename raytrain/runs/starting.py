"""How `raytrain stop` reaches a command that has no attempt yet: it checks, prepares data or waits for workers."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from raytrain.errors import InputError
from raytrain.runs.attempts import STALE_SECONDS
from raytrain.runs.folder import RunFolder
from raytrain.runs.keeping_up import running_beside
from raytrain.runs.processes import Process
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedError, Record

# Hidden, and one for each command, so that it is no part of a run that is there already.
_PREFIX = ".starting-"
_SECONDS_BETWEEN = 1.0


class Starting(Record):
    """A command's sign of life."""

    launch: str
    driver: Process
    time: float

    @classmethod
    def all_in(cls, run: RunFolder) -> list["Starting"]:
        found = []
        for name in run.location.names():
            with contextlib.suppress(DamagedError):
                if name.startswith(_PREFIX) and name.endswith(".json") and (each := cls.read(run.location / name)):
                    found += [each] if name == _files(run, each.launch)[0].name else []
        return [each for each in found if time.time() - each.time < STALE_SECONDS and not each.driver.is_known_dead()]

    def request_stop(self, run: RunFolder) -> None:
        _files(run, self.launch)[1].write(b"stop\n")


class StartingNotice:
    """Kept up from a thread until the command has an attempt. It leaves nothing, since the run may be refused."""

    def __init__(self, run: RunFolder, launch: str, stop: Callable[[], None]) -> None:
        self.stop_requested = False
        self._run, self._launch, self._stop = run, launch, stop

    @contextlib.contextmanager
    def kept_up(self) -> Iterator[None]:
        if not self._run.location.is_local:
            self._run.location.names()  # This imports the store's client, which two threads must not do at once.
        with running_beside(self._keep_up, "raytrain-starting"):
            yield

    def _keep_up(self, closing: threading.Event) -> None:
        notice, request = _files(self._run, self._launch)
        folders = Path(notice.url).parents if notice.is_local else ()
        new_folders = [folder for folder in folders if not os.path.exists(folder)]
        # The command itself reports a folder that cannot be reached.
        while not closing.is_set():
            with contextlib.suppress(InputError):
                if not self.stop_requested and self._run.attempts.owned_by(self._launch):
                    break
                notice.write(Starting(launch=self._launch, driver=Process.current(), time=time.time()).to_bytes())
                if not self.stop_requested and request.read() is not None:
                    self.stop_requested = True
                    self._stop()
            closing.wait(_SECONDS_BETWEEN)
        with contextlib.suppress(InputError, OSError):
            notice.remove()
            request.remove()
            for folder in new_folders:
                folder.rmdir()


def _files(run: RunFolder, launch: str) -> tuple[Location, Location]:
    return run.location / f"{_PREFIX}{launch}.json", run.location / f"{_PREFIX}{launch}.stop"
