"""Turns Ctrl-C, SIGTERM and an early `raytrain stop` into a request that the driver save and stop."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from raytrain.errors import Interrupted
from raytrain.runs.driver_heartbeat import DriverHeartbeat
from raytrain.runs.folder import RunFolder

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupts:
    """Remembers the first signal that a command receives, and raises `Interrupted` unless that is deferred."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self.deferred = False
        """Set once there is something to save. Until then, a signal ends the command at once."""
        self.echoed = False
        """Set where a launcher passes its own signals on, so that a second SIGINT is not a second Ctrl-C."""
        self._pid = os.getpid()

    def requested(self) -> bool:
        return self.signal is not None

    @contextlib.contextmanager
    def handling(self) -> Iterator[None]:
        """Installs the signal handlers for the block, and then puts the caller's back."""
        with handlers_restored():
            if _on_main_thread():
                for number in STOP_SIGNALS:
                    signal.signal(number, self._receive)
            try:
                yield
            except KeyboardInterrupt:  # A call to Ray that is interrupted raises a plain one of its own.
                raise Interrupted(self.signal or signal.SIGINT) from None

    @contextlib.contextmanager
    def stoppable(self, run: RunFolder, launch: str) -> Iterator[None]:
        """Until the command has an attempt, `raytrain stop` ends the block as Ctrl-C would, but as a success."""
        driver = threading.current_thread()

        def interrupt() -> None:
            if driver is not threading.main_thread():  # No signal reaches it, so it stops when its workers first ask.
                self.signal = signal.SIGINT
            elif driver.ident and not self.requested():
                signal.pthread_kill(driver.ident, signal.SIGINT)

        if not run.location.is_local:
            run.location.names()  # This imports the store's client, which two threads must not do at once.
        heartbeat = DriverHeartbeat(run, launch, starting=True, on_stop=interrupt)
        try:
            with heartbeat:
                yield
        except KeyboardInterrupt:
            if not heartbeat.stop_requested:
                raise
        if heartbeat.stop_requested:
            self.signal = None

    def _receive(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGTERM and os.getpid() != self._pid:  # This is how a user's Pool ends its forks.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        # Supervisors repeat a signal, which must not break off the clean-up. A person who repeats Ctrl-C means it.
        is_first = self.signal is None
        is_second_ctrl_c = self.signal == number == signal.SIGINT and not self.echoed
        self.signal = self.signal or number
        if is_second_ctrl_c or (is_first and not self.deferred):
            raise Interrupted(number)


@contextlib.contextmanager
def handlers_restored() -> Iterator[None]:
    """Puts the handlers for SIGINT and SIGTERM back after a block that replaces them."""
    previous = [signal.getsignal(number) for number in STOP_SIGNALS]
    try:
        yield
    finally:
        for number, handler in zip(STOP_SIGNALS, previous, strict=True):
            if handler is not None and _on_main_thread():
                signal.signal(number, handler)


@contextlib.contextmanager
def sigterm_fatal() -> Iterator[None]:
    """Lets SIGTERM kill this process during a long wait in C++, where no handler of Python's would run."""
    with handlers_restored():
        if _on_main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        yield


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
