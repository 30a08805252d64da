"""Writes and reads the journal: a run's metrics and events, as JSON Lines.

Object stores cannot append, so the journal is cut into short segments, and the last one is rewritten whole.
"""

import threading
import time
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field, ValidationError

from raytrain.runs.folder import RunFolder
from raytrain.storage.location import Location
from raytrain.storage.records import Record

SEGMENT_LINES = 200


class Histogram(Record):
    """The distribution of one tensor's values, in the form that TensorBoard takes."""

    low: float
    high: float
    sum: float
    squares: float
    counts: list[int]
    """The number of values in each of the equal buckets from `low` to `high`."""


class Entry(Record):
    """One line of the journal. Its `kind` decides which of the other fields are set."""

    kind: Literal["restart", "started", "metrics", "system", "sample", "histograms", "note", "warning", "evaluation"]
    step: int
    time: float = Field(default_factory=time.time)
    attempt: int = 0
    epoch: float | None = None
    last_step: int | None = None
    metrics: dict[str, float] = {}
    usage: dict[str, float] | None = None
    """How much of the nodes' processors and memory is in use."""
    histograms: dict[str, Histogram] | None = None
    workers: int | None = None
    text: str | None = None
    file: str | None = None
    """A sample's path within the run folder."""
    settings: dict[str, Any] | None = None
    """What the figures of `raytrain eval` were measured under."""


def _segment(run: RunFolder, attempt: int, index: int) -> Location:
    return run.location / "journal" / f"attempt-{attempt:04d}-{index:06d}.jsonl"


class JournalWriter:
    """Buffers one attempt's entries, and writes them to the run folder at each flush."""

    def __init__(self, run: RunFolder, attempt: int) -> None:
        self._run = run
        self._attempt = attempt
        self._entries: list[Entry] = []
        self._segment_index = 0
        self._lines_stored = 0
        self._flushing = threading.Lock()

    def append(self, entry: Entry) -> None:
        """Adds an entry to the buffer, without waiting for storage."""
        self._entries.append(entry.model_copy(update={"attempt": self._attempt}))

    def flush(self) -> None:
        with self._flushing:
            while len(self._entries) > self._lines_stored:
                entries = self._entries[:SEGMENT_LINES]
                text = "".join(entry.model_dump_json(exclude_none=True) + "\n" for entry in entries)
                _segment(self._run, self._attempt, self._segment_index).write(text.encode())
                self._lines_stored = len(entries)
                if self._lines_stored == SEGMENT_LINES:
                    del self._entries[:SEGMENT_LINES]
                    self._segment_index += 1
                    self._lines_stored = 0


class JournalReader:
    """Follows a run's journal from attempt to attempt, and remembers how far it has read."""

    def __init__(self, run: RunFolder, first_attempt: int = 1) -> None:
        self._run = run
        self._attempt = first_attempt
        self._segment_index = 0
        self._lines_read = 0

    def new_entries(self) -> Iterator[Entry]:
        """Yields what has been written since the last call, in order."""
        # The listing comes first, so that an attempt's last read is made after it was replaced, and misses nothing.
        later = [attempt.number for attempt in self._run.attempts.all() if attempt.number > self._attempt]
        yield from self._rest_of_attempt()
        for number in later:
            self._attempt = number
            self._segment_index = 0
            self._lines_read = 0
            yield from self._rest_of_attempt()

    def _rest_of_attempt(self) -> Iterator[Entry]:
        while True:
            lines = (_segment(self._run, self._attempt, self._segment_index).read() or b"").splitlines()
            for line in lines[self._lines_read :]:
                self._lines_read += 1
                try:
                    yield Entry.model_validate_json(line)
                except ValidationError:
                    continue  # A damaged line, or a kind from a later release, must not hide the rest.
            if len(lines) < SEGMENT_LINES:
                return
            self._segment_index += 1
            self._lines_read = 0
