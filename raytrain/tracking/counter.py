"""Shows how far a long command has come through its items."""

import time

from raytrain.tracking.formatting import duration_text
from raytrain.tracking.terminal import Terminal

_LIVE_SECONDS = 0.2
_SECONDS_BETWEEN_LINES = 5


class Counter:
    """Shows the items done, their speed and the time left. A command that is quick shows nothing."""

    def __init__(self, terminal: Terminal, noun: str, total: int | None) -> None:
        self._terminal = terminal
        self._noun = noun
        self._total = total
        self._began = self._shown_at = time.monotonic()

    def show(self, done: int) -> None:
        now = time.monotonic()
        if now - self._shown_at < (_LIVE_SECONDS if self._terminal.is_live else _SECONDS_BETWEEN_LINES):
            return
        self._shown_at = now
        speed = done / (now - self._began)
        if self._total:
            left = duration_text((self._total - done) / speed)
            self._terminal.waiting(f"{done:,} of {self._total:,} {self._noun}  {speed:,.0f}/s  {left} left")
        else:
            self._terminal.waiting(f"{done:,} {self._noun}  {speed:,.0f}/s")
