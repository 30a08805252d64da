"""A timeout for the driver's calls to Ray.

Most have none of their own, and no signal breaks them off, so a frozen head would hold the command for ever.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import ParamSpec, TypeVar

from raytrain.errors import TrainingError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

TIMEOUT_SECONDS = 60.0
_SHORT_TIMEOUT_SECONDS = 5.0


class RayTimeoutError(TrainingError):
    """A part of Ray is frozen, or cannot be reached."""

    def __init__(self, part: str, seconds: float) -> None:
        super().__init__(
            f"{part} has not answered for {seconds:.0f} s. Check the head node's processes and memory. "
            "The same command resumes from the last checkpoint."
        )


class RayCalls:
    """Makes calls to Ray in threads that can be given up. A process has one, as it has one connection to Ray."""

    def __init__(self) -> None:
        self._is_stopping: Callable[[], bool] = lambda: False
        self._has_timed_out = False

    @contextlib.contextmanager
    def short_timeout_when(self, is_stopping: Callable[[], bool]) -> Iterator[None]:
        """Shortens the timeout while `is_stopping` holds. A call that has timed out shortens it too."""
        self._is_stopping = is_stopping
        try:
            yield
        finally:
            self._is_stopping = lambda: False
            self._has_timed_out = False

    def with_timeout(self, call: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(call)
        def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
            return self._result(in_background(lambda: call(*arguments, **options)))

        return run

    def _result(self, future: Future[Result]) -> Result:
        # The seconds are counted, since the clock runs on while Ctrl-Z suspends the driver and its Ray together.
        waited = 0
        while not wait([future], timeout=1).done:
            waited += 1
            is_ending = self._has_timed_out or self._is_stopping()
            if waited >= (_SHORT_TIMEOUT_SECONDS if is_ending else TIMEOUT_SECONDS):
                self._has_timed_out = True
                raise RayTimeoutError("Ray", waited)
        return future.result()


def in_background(call: Callable[[], Result]) -> Future[Result]:
    """Runs `call` in a daemon thread. An executor's thread would be waited for at the exit."""
    future: Future[Result] = Future()

    def work() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name="raytrain-ray", daemon=True).start()
    return future


RAY_CALLS = RayCalls()
