"""Tries a remote store again, with back-off, for as long as this process has been told to."""

import contextlib
import functools
import itertools
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from raytrain.errors import OutageError, StorageError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_FEWEST_TRIES = 4
_SLOW_TRIES_SECONDS = 45  # Tries that each wait out a silence count for more than those that fail at once.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 4.0
_JITTER = random.Random()  # The global generator may be a user's.


class RetryPolicy:
    """One for the process, since saves, reads and the journal each have their own thread."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._waiting: set[int] = set()

    @contextlib.contextmanager
    def lasting(self, seconds: float) -> Iterator[None]:
        """It also holds for the calls that are already waiting."""
        before, self._seconds = self._seconds, seconds
        try:
            yield
        finally:
            self._seconds = before

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def retrying(self, action: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(action)
        def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
            thread, start, tries = threading.get_ident(), time.monotonic(), itertools.count(1)
            is_nested = thread in self._waiting
            try:
                while True:
                    try:
                        return action(*arguments, **options)
                    except OutageError as error:
                        self._waiting.add(thread)
                        self._pause(next(tries), time.monotonic() - start, error)
            finally:
                if not is_nested:
                    self._waiting.discard(thread)

        return run

    def _pause(self, tries: int, waited: float, error: OutageError) -> None:
        if (tries >= _FEWEST_TRIES or waited >= _SLOW_TRIES_SECONDS) and waited >= self._seconds:
            waited_for = f" It was tried for {waited:.0f} s; cluster.outage_seconds sets how long."
            raise StorageError(f"{error}{waited_for if self._seconds else ''}") from error.__cause__
        time.sleep(min(_FIRST_PAUSE * 2 ** min(tries - 1, 10), _LONGEST_PAUSE) * _JITTER.uniform(0.5, 1))


RETRY_POLICY = RetryPolicy()
