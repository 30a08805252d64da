"""Reads the logs of a run's processes as one, in the order of time."""

import heapq
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from raytrain.runs.folder import RunFolder
from raytrain.runs.logs import SegmentName

_LINE = re.compile(r"(\S+Z) \[([\w ]+)\] (.*)", re.DOTALL)


@dataclass(frozen=True)
class LogLine:
    """One line that a run has printed."""

    attempt: int
    """0 for a log that was not kept by attempt."""
    time: str
    source: str
    """`driver`, `worker N` or `ray`."""
    text: str


class LogReader:
    """Follows a run's logs, and remembers how far it has read each."""

    def __init__(self, run: RunFolder, attempt: int | None = None) -> None:
        self._folder = run.location / "logs"
        self._attempt = attempt
        self._places: dict[tuple[int, str], tuple[int, int]] = {}
        """For each attempt and process, the last segment that was read, and how many of its lines."""
        self._others_read: set[str] = set()

    def new_lines(self) -> Iterator[LogLine]:
        files = {file: SegmentName.parse(file) for file in self._folder.names() if file.endswith(".log")}
        for file, name in files.items():
            if name is None and self._attempt is None and file not in self._others_read:
                self._others_read.add(file)
                yield from (LogLine(0, "", "ray", line) for line in self._lines(file))
        for attempt, names in itertools.groupby(sorted(filter(None, files.values())), lambda name: name.attempt):
            if self._attempt in (None, attempt):
                processes = [self._of_process(list(own)) for _, own in itertools.groupby(names, lambda n: n.process)]
                yield from heapq.merge(*processes, key=lambda line: line.time)

    def _of_process(self, names: list[SegmentName]) -> Iterator[LogLine]:
        for name in names:
            key = name.attempt, name.process
            index, count = self._places.get(key, (0, 0))
            if name.index < index:
                continue
            lines = [_parse(name.attempt, line) for line in self._lines(str(name))]
            if not lines:  # It has been deleted since the listing.
                continue
            if name.index > index + 1:
                yield LogLine(name.attempt, lines[0].time, lines[0].source, "[Lines were dropped here, at the cap.]")
            self._places[key] = name.index, len(lines)
            yield from lines[count if name.index == index else 0 :]

    def _lines(self, file: str) -> list[str]:
        return ((self._folder / file).read() or b"").decode(errors="replace").split("\n")[:-1]


def _parse(attempt: int, line: str) -> LogLine:
    match = _LINE.fullmatch(line)
    return LogLine(attempt, *match.groups()) if match else LogLine(attempt, "", "driver", line)
