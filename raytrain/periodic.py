"""The one way to do something every so often: in this thread while it waits, or in the background."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Self


def ticks(interval: float, timeout: float = math.inf) -> Iterator[float]:
    """Yields the seconds waited so far: at once, and then after each `interval`, until `timeout` has passed.

    The body of the loop polls, and leaves it when it is done. The loop's `else` is then the timeout.
    """
    start = time.monotonic()
    yield 0.0
    while time.monotonic() - start < timeout:
        time.sleep(interval)
        yield time.monotonic() - start


class Periodic:
    """A thread that calls `work` at once and then after each `interval`, and `finish` once it is closed."""

    def __init__(
        self, name: str, interval: float, work: Callable[[], object], finish: Callable[[], object] = lambda: None
    ) -> None:
        self._interval = interval
        self._work = work
        self._finish = finish
        self._cancelled = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"raytrain-{name}", daemon=True)

    def start(self) -> Self:
        self._thread.start()
        return self

    def cancel(self) -> None:
        """Ends the calls without waiting, so `work` itself may call this."""
        self._cancelled.set()

    def close(self, timeout: float | None = None) -> bool:
        """Returns whether the thread has ended in time."""
        self.cancel()
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _run(self) -> None:
        while not self._cancelled.is_set():
            self._work()
            self._cancelled.wait(self._interval)
        self._finish()
