"""What every reader of records is given: a file or a range of one, and two callbacks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from raytrain.config.formats import FORMATS
from raytrain.data.files.decoding import PIECE_CHARACTERS, decode, read_text
from raytrain.data.files.sources import Source, scratch_folder
from raytrain.data.files.streams import ByteRange
from raytrain.errors import InputError

Record = tuple[int, dict[str, Any]]
"""A record's line or row number within its segment, and its values."""
Choose = Callable[[Sequence[str], Sequence[str]], Sequence[str]]
"""Given a file's columns and those that it declares to hold text, says which to read."""
Reject = Callable[[int, str], None]
"""Is called with the number of a bad record and its problem. Unless it raises, the record is skipped."""


@dataclass(frozen=True)
class Segment:
    """A segment is a whole file or a range of one, with its format and encoding."""

    file: Source
    format: str
    encoding: str
    start: int = 0
    stop: int | None = None
    """The range is in bytes, or in row groups for Parquet. None stands for the whole file."""

    def where(self, number: int) -> str:
        """Locates one of the segment's lines or rows in its file, for a message."""
        if self.format in FORMATS and not FORMATS[self.format].has_lines:
            return f"{self.file}, row {number}"
        return f"{self.file}:{self._lines_before() + number}"

    def refuse(self, number: int, problem: str) -> NoReturn:
        """The `Reject` for data in which no record may be skipped."""
        raise InputError(f"{self.where(number)}: {problem}. Mend or remove it.")

    @contextlib.contextmanager
    def path(self) -> Iterator[Path]:
        with scratch_folder() as scratch:
            yield self.file.fetch(scratch)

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
        """Reads all of the file before the segment, so it is only for messages."""
        stream = ByteRange(self.file.location, 0, self.start)
        return sum(piece.count(b"\n") for piece in iter(lambda: stream.read1(PIECE_CHARACTERS), b""))
