"""Keeps a listener up to date from a thread of its own."""

import threading
from collections.abc import Callable


class Follower:
    def __init__(self, catch_up: Callable[[bool], None], seconds: float) -> None:
        """`catch_up` is called every so often, and one last time with True."""
        self._catch_up, self._seconds = catch_up, seconds
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="raytrain-follow", daemon=True)
        self._thread.start()

    def close(self, seconds: float) -> bool:
        """Returns whether the last call ended in time."""
        self._closing.set()
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _run(self) -> None:
        while not self._closing.is_set():
            self._catch_up(False)
            self._closing.wait(self._seconds)
        self._catch_up(True)
