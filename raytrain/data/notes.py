"""Notes: the lines that tell the user what is being done with the data."""

import time
from collections.abc import Callable, Sequence

Note = Callable[[str], None]
"""Shows one line to the user."""


def throttled(note: Note, seconds: float) -> Note:
    """Passes on one line each `seconds` and drops the rest, so that quick work shows no progress at all."""
    due = time.monotonic() + seconds

    def show(text: str) -> None:
        nonlocal due
        if time.monotonic() > due:
            due = time.monotonic() + seconds
            note(text)

    return show


def first_and_count(items: Sequence[object]) -> str:
    return f"{items[0]} and {len(items) - 1:,} more" if len(items) > 1 else str(items[0])
