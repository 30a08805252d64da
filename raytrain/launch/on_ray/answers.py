"""A time limit for the driver's calls to Ray.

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

ANSWER_SECONDS = 60.0
_HURRIED_SECONDS = 5.0
_TURN_SECONDS = 1.0


class UnansweredError(TrainingError):
    """A part of Ray is frozen, or cannot be reached."""

    def __init__(self, part: str, seconds: float) -> None:
        super().__init__(
            f"{part} has not answered for {seconds:.0f} s. Check the head node's processes and memory. "
            "The same command resumes from the last checkpoint."
        )


class Answers:
    """One for the process, as its connection to Ray is."""

    def __init__(self) -> None:
        self._is_stopping: Callable[[], bool] = lambda: False
        self._has_given_up = False

    @contextlib.contextmanager
    def hurried_when(self, is_stopping: Callable[[], bool]) -> Iterator[None]:
        """After a signal, as after one call that was given up, the command is ending and waits only briefly."""
        self._is_stopping = is_stopping
        try:
            yield
        finally:
            self._is_stopping = lambda: False
            self._has_given_up = False

    def awaited(self, call: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(call)
        def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
            answer = in_background(lambda: call(*arguments, **options))
            self._wait_for(answer)
            return answer.result()

        return run

    def _wait_for(self, answer: Future[Result]) -> None:
        """Turns are counted, since the clock runs on while Ctrl-Z suspends the driver and its Ray together."""
        waited = 0.0
        while not wait([answer], _TURN_SECONDS).done:
            waited += _TURN_SECONDS
            if waited >= (_HURRIED_SECONDS if self._has_given_up or self._is_stopping() else ANSWER_SECONDS):
                self._has_given_up = True
                raise UnansweredError("Ray", waited)


def in_background(call: Callable[[], Result]) -> Future[Result]:
    """An executor's thread would be waited for at the exit."""
    answer: Future[Result] = Future()

    def work() -> None:
        try:
            answer.set_result(call())
        except BaseException as error:
            answer.set_exception(error)

    threading.Thread(target=work, name="raytrain-ray", daemon=True).start()
    return answer


ANSWERS = Answers()
