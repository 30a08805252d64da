"""Turns Ctrl-C and SIGTERM into a request to save and stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from raytrain.errors import Interrupted

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupts:
    def __init__(self) -> None:
        self.signal: int | None = None
        self.deferred = False
        """Until there is something to save, a signal ends the command at once."""

    def requested(self) -> bool:
        return self.signal is not None

    @contextlib.contextmanager
    def handling(self) -> Iterator[None]:
        previous = [signal.getsignal(number) for number in _SIGNALS]
        self.install()
        try:
            yield
        finally:
            for number, handler in zip(_SIGNALS, previous, strict=True):
                if handler is not None and _on_main_thread():
                    signal.signal(number, handler)

    def install(self) -> None:
        if _on_main_thread():
            for number in _SIGNALS:
                signal.signal(number, self._receive)

    def _receive(self, number: int, _: FrameType | None) -> None:
        # Supervisors repeat SIGTERM. A person who repeats Ctrl-C means it.
        insists = self.signal == number == signal.SIGINT
        self.signal = self.signal or number
        if insists or not self.deferred:
            raise Interrupted(number)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
