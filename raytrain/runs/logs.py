"""Keeps what a process prints in the run folder, by attempt and within a cap.

Object stores cannot append, so a log is cut into segments, and the last one is rewritten whole.
"""

import contextlib
import os
import re
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from typing import Any, TextIO

from raytrain.errors import InputError
from raytrain.periodic import Periodic
from raytrain.redaction import redact
from raytrain.runs.folder import RunFolder

DRIVER = "driver"
SEGMENT_CHARACTERS = 1 << 18
FIRST_SEGMENTS = 4
LAST_SEGMENTS = 28
MAX_LINE_CHARACTERS = 10_000

_CLOSE_SECONDS = 5
_NAME = re.compile(r"attempt-(\d+)-([0-9a-f]+)-(\d+)\.log")

Attribute = Callable[[str], tuple[str, str]]
"""Splits a printed line into who printed it, and its text."""


@dataclass(frozen=True, order=True)
class SegmentName:
    """Names one file of `logs/`."""

    attempt: int
    process: str
    index: int

    @classmethod
    def parse(cls, name: str) -> "SegmentName | None":
        match = _NAME.fullmatch(name)
        return cls(int(match[1]), match[2], int(match[3])) if match else None

    def __str__(self) -> str:
        return f"attempt-{self.attempt:04d}-{self.process}-{self.index:06d}.log"


class RunLog:
    """One process's log. It is held in memory until there is a run folder to keep it in.

    Of each attempt it keeps the first and the last segments, and deletes those between.
    """

    def __init__(self) -> None:
        self._process = uuid.uuid4().hex[:8]
        self._lock = threading.RLock()
        self._pending: list[str] = []
        self._pending_characters = 0
        self._attempt = 0
        self._index = 0
        self._current = ""
        self._unwritten: dict[SegmentName, str] = {}
        self._written: set[SegmentName] = set()
        self._obsolete: set[SegmentName] = set()
        self._thread: Periodic | None = None

    def add(self, source: str, text: str) -> None:
        """Queues some whole lines. It never waits for storage."""
        now = time.time()
        stamp = f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(now))}.{int(now % 1 * 1000):03d}Z [{source}] "
        with self._lock:
            self._pending += [stamp + line for line in text.split("\n")]
            self._pending_characters += len(stamp) + len(text)
            if self._pending_characters > SEGMENT_CHARACTERS:
                self._cut()

    @contextlib.contextmanager
    def capturing(self, attribute: Attribute, echo: bool) -> Iterator[None]:
        """Takes in what Python prints during the block. Without `echo`, it no longer reaches the terminal."""
        out, err = (_Tap(stream, self, attribute, echo) for stream in (sys.stdout, sys.stderr))
        with closing(out), closing(err), redirect_stdout(out), redirect_stderr(err):
            yield

    def keep_in(self, run: RunFolder, attempt: int) -> None:
        """Begins to write, from a thread. `attempt` is the number that the next attempt will take."""
        with self._lock:
            self._attempt = attempt
            self._unwritten = {self._name(name.index): text for name, text in self._unwritten.items()}

        def flush() -> None:
            with contextlib.suppress(InputError):  # Training reports a fault that lasts.
                self._flush(run)

        self._thread = Periodic("log", 0.5 if run.location.is_local else 2, flush, flush).start()

    def close(self) -> None:
        if self._thread:
            self._thread.close(_CLOSE_SECONDS)

    def _flush(self, run: RunFolder) -> None:
        if not self._pending and not self._unwritten:
            return
        if run.record() is None:  # On a disk, any write would bring a deleted folder back.
            return
        newest = max((attempt.number for attempt in run.attempts.all()), default=0)
        with self._lock:
            if newest > self._attempt:
                self._attempt = newest
                self._index = 0
                self._current = ""
            self._cut()
            segments = list(self._unwritten.items())
        for name, text in segments:
            (run.location / "logs" / str(name)).write(text.encode(errors="backslashreplace"))
            with self._lock:
                self._written.add(name)
                if self._unwritten.get(name) is text:
                    del self._unwritten[name]
        with self._lock:
            obsolete = self._obsolete & self._written
            self._obsolete.clear()
        for name in obsolete:
            (run.location / "logs" / str(name)).remove()
            self._written.remove(name)

    def _cut(self) -> None:
        """Moves the queued lines into segments. They are redacted first, since half a credential would not be known."""
        lines = redact("\n".join(self._pending)).split("\n") if self._pending else []
        self._pending = []
        self._pending_characters = 0
        parts = [self._current]
        size = len(self._current)
        for line in lines:
            if size >= SEGMENT_CHARACTERS:
                self._unwritten[self._name(self._index)] = "".join(parts)
                self._open_next_segment()
                parts = []
                size = 0
            parts.append(f"{line[:MAX_LINE_CHARACTERS]}\n")
            size += len(parts[-1])
        if lines:
            self._current = self._unwritten[self._name(self._index)] = "".join(parts)

    def _open_next_segment(self) -> None:
        self._index += 1
        if self._index - LAST_SEGMENTS >= FIRST_SEGMENTS:
            name = self._name(self._index - LAST_SEGMENTS)
            self._unwritten.pop(name, None)
            self._obsolete.add(name)

    def _name(self, index: int) -> SegmentName:
        return SegmentName(self._attempt, self._process, index)


class _Tap:
    """Stands for a standard stream, and hands its whole lines to the log. Once closed, it only passes them on."""

    def __init__(self, stream: TextIO, log: RunLog, attribute: Attribute, echo: bool) -> None:
        self._stream = stream
        self._log = log
        self._attribute = attribute
        self._echo = echo
        self._pid: int | None = os.getpid()
        self._rest = ""

    def write(self, text: str) -> int:
        is_open = self._pid == os.getpid()  # A fork must not take a lock that another thread may have held.
        if self._echo or not is_open:
            self._stream.write(text)
        if is_open:
            *lines, rest = (self._rest + text).replace("\r\n", "\n").split("\n")
            self._rest = _last_drawn(rest)[:SEGMENT_CHARACTERS]
            for line in lines:
                source, printed = self._attribute(line)
                self._log.add(source, _last_drawn(printed))
        return len(text)

    def writelines(self, lines: list[str]) -> None:
        self.write("".join(lines))

    def close(self) -> None:
        if self._rest:
            self._log.add(*self._attribute(self._rest))
        self._rest = ""
        self._pid = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _last_drawn(line: str) -> str:
    """Drops what a progress bar has drawn over."""
    return line[line.rstrip("\r").rfind("\r") + 1 :]
