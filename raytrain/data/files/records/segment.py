"""A file, or a stretch of one, and how to read it."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrain.config.formats import FORMATS
from raytrain.data.files.decoding import PIECE_CHARACTERS, decode, read_text
from raytrain.data.files.sources import Source
from raytrain.data.files.streams import ByteRange

Record = tuple[int, dict[str, Any]]
"""Its line or row within the segment, and its values."""
Choose = Callable[[Sequence[str], Sequence[str]], Sequence[str]]
"""Given a file's columns and those that it declares to hold text, says which to read."""
Reject = Callable[[int, str], None]
"""Told the line and the fault of a bad record. It raises, or else the record is skipped."""


@dataclass(frozen=True)
class Segment:
    """What one call of a reader reads."""

    file: Source
    format: str
    encoding: str
    start: int = 0
    stop: int | None = None
    """Bytes, or Parquet's row groups. None for the whole file."""

    def where(self, number: int) -> str:
        if self.format in FORMATS and not FORMATS[self.format].has_lines:
            return f"{self.file}, row {number}"
        return f"{self.file}:{self._lines_before() + number}"

    @contextlib.contextmanager
    def path(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
            yield self.file.fetch(Path(scratch))

    @contextlib.contextmanager
    def opened(self) -> Iterator[Callable[[], Iterator[str]]]:
        """Gives a function that reads the text from its start. A remote file is fetched once."""
        if (stop := self.stop) is not None:
            yield lambda: decode(ByteRange(self.file.location, self.start, stop), self.where, self.encoding)
            return
        with self.path() as path:
            yield lambda: read_text(path, str(self.file), self.encoding)

    def text(self) -> Iterator[str]:
        with self.opened() as text:
            yield from text()

    def _lines_before(self) -> int:
        """Counted only for a message."""
        stream = ByteRange(self.file.location, 0, self.start)
        return sum(piece.count(b"\n") for piece in iter(lambda: stream.read1(PIECE_CHARACTERS), b""))
