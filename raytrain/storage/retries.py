"""Retries requests to a remote store that is down, with exponential back-off."""

import contextlib
import functools
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from raytrain.errors import OutageError, StorageError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MIN_TRIES = 4
_SLOW_TRIES_SECONDS = 45  # Tries that each ran into a timeout are enough after this long, however few.
_UNPROVEN_SECONDS = 5
_FIRST_DELAY_SECONDS = 0.2
_MAX_DELAY_SECONDS = 4.0
_JITTER = random.Random()  # The global generator may be a user's.


class UnprovenError(OutageError):
    """A request that has never worked has failed. A mistake is likelier than an outage, so it is retried briefly."""


class RetryPolicy:
    """Decides how long a failed request is retried. The threads that save, read and write the journal share one."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._waiting: set[int] = set()

    @contextlib.contextmanager
    def retrying_for(self, seconds: float) -> Iterator[None]:
        """Within the block an outage is waited out for this long, also by calls that are already waiting."""
        before = self._seconds
        self._seconds = seconds
        try:
            yield
        finally:
            self._seconds = before

    @property
    def is_waiting(self) -> bool:
        """Whether any thread is waiting out an outage."""
        return bool(self._waiting)

    def retry(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        """A decorator that calls the function again after each OutageError."""

        @functools.wraps(function)
        def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            thread = threading.get_ident()
            start = time.monotonic()
            tries = 0
            is_nested = thread in self._waiting
            try:
                while True:
                    try:
                        return function(*args, **kwargs)
                    except OutageError as error:
                        tries += 1
                        self._waiting.add(thread)
                        self._back_off(tries, time.monotonic() - start, error)
            finally:
                if not is_nested:
                    self._waiting.discard(thread)

        return wrapper

    def _back_off(self, tries: int, waited: float, error: OutageError) -> None:
        """Sleeps before the next try, or gives up with a StorageError, which no outer call retries."""
        if isinstance(error, UnprovenError) and waited >= _UNPROVEN_SECONDS:
            raise StorageError(str(error)) from error.__cause__
        has_tried_enough = tries >= _MIN_TRIES or waited >= _SLOW_TRIES_SECONDS
        if has_tried_enough and waited >= self._seconds:
            hint = f" It was tried for {waited:.0f} s; cluster.outage_seconds sets how long." if self._seconds else ""
            raise StorageError(f"{error}{hint}") from error.__cause__
        delay = min(_FIRST_DELAY_SECONDS * 2 ** min(tries - 1, 10), _MAX_DELAY_SECONDS)
        time.sleep(delay * _JITTER.uniform(0.5, 1))


RETRY_POLICY = RetryPolicy()
