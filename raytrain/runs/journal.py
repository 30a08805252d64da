"""Metrics and events as JSON Lines. Object stores cannot append, so the open segment is rewritten whole."""

import threading
import time
from collections.abc import Iterator
from typing import Literal

from pydantic import Field, ValidationError

from raytrain.runs.folder import RunFolder
from raytrain.storage.location import Location
from raytrain.storage.records import Record

SEGMENT_LINES = 200


class Histogram(Record):
    low: float
    high: float
    sum: float
    squares: float
    counts: list[int]
    """Of equal buckets from `low` to `high`."""


class Entry(Record):
    kind: Literal["restart", "started", "metrics", "system", "sample", "histograms", "note", "warning"]
    step: int
    time: float = Field(default_factory=time.time)
    attempt: int = 0
    epoch: float | None = None
    last_step: int | None = None
    metrics: dict[str, float] = {}
    usage: dict[str, float] | None = None
    """Of the nodes' processors and memory."""
    histograms: dict[str, Histogram] | None = None
    workers: int | None = None
    text: str | None = None
    file: str | None = None
    """A sample's path within the run folder."""


def _segment(run: RunFolder, attempt: int, index: int) -> Location:
    return run.location / "journal" / f"attempt-{attempt:04d}-{index:06d}.jsonl"


class JournalWriter:
    def __init__(self, run: RunFolder, attempt: int) -> None:
        self._run, self._attempt = run, attempt
        self._lines: list[Entry] = []
        self._index = self._stored = 0
        self._flushing = threading.Lock()

    def append(self, entry: Entry) -> None:
        """Never waits for storage."""
        self._lines.append(entry.model_copy(update={"attempt": self._attempt}))

    def flush(self) -> None:
        with self._flushing:
            while len(entries := self._lines[:SEGMENT_LINES]) > self._stored:
                text = "".join(entry.model_dump_json(exclude_none=True) + "\n" for entry in entries)
                _segment(self._run, self._attempt, self._index).write(text.encode())
                self._stored = len(entries)
                if self._stored == SEGMENT_LINES:
                    del self._lines[:SEGMENT_LINES]
                    self._index, self._stored = self._index + 1, 0


class JournalReader:
    def __init__(self, run: RunFolder, first_attempt: int = 1) -> None:
        self._run, self._attempt = run, first_attempt
        self._index = self._seen = 0

    def new_entries(self) -> Iterator[Entry]:
        """What has been written since the last call, in order."""
        # Listing first means that an attempt is left only after a read made once it had been replaced.
        later = [attempt.number for attempt in self._run.attempts.all() if attempt.number > self._attempt]
        yield from self._rest_of_attempt()
        for number in later:
            self._attempt, self._index, self._seen = number, 0, 0
            yield from self._rest_of_attempt()

    def _rest_of_attempt(self) -> Iterator[Entry]:
        while True:
            lines = (_segment(self._run, self._attempt, self._index).read() or b"").splitlines()
            for line in lines[self._seen :]:
                self._seen += 1
                try:
                    yield Entry.model_validate_json(line)
                except ValidationError:
                    continue  # A damaged line, or a kind from a later release, must not hide the rest.
            if len(lines) < SEGMENT_LINES:
                return
            self._index, self._seen = self._index + 1, 0
