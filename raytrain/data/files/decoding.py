"""Decodes a file to text in pieces of a fixed size, and refuses what is not text."""

import codecs
import io
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from raytrain.data.files.streams import unpacked
from raytrain.errors import InputError

PIECE_CHARACTERS = 1 << 20
MAX_RECORD_CHARACTERS = 1 << 26

# A NUL, or what `surrogateescape` leaves of a byte that the encoding lacks.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_LFS_POINTER = "version https://git-lfs."

Where = Callable[[int], str]
"""Turns the number of a line or row into the words that locate it in a message, such as `a.csv:7`."""


class NotTextError(InputError):
    """A file is not text in the given encoding. A caller with another setting raises it again with its own `advice`."""

    def __init__(self, problem: str, advice: str = "Set data.encoding") -> None:
        super().__init__(
            f"{problem} {advice} to the file's encoding, such as cp1252, or utf-16 for what Windows saves as Unicode. "
            "If the file is compressed, end its name in .gz, .zst, .bz2 or .xz. "
            "If it is an archive or a binary file, unpack it or save it as plain text."
        )
        self.problem = problem
        self.advice = advice

    def __reduce__(self) -> tuple[Any, ...]:
        return NotTextError, (self.problem, self.advice)


def read_text(
    path: Path, name: str, encoding: str, size: int = PIECE_CHARACTERS, errors: str = "surrogateescape"
) -> Iterator[str]:
    """Unpacks and decodes a file. `path` may be a copy, so `name` gives the compression and is shown in messages."""
    with unpacked(path, name) as stream:
        yield from decode(stream, lambda line: f"{name}:{line}", encoding, size, errors)


def decode(
    stream: Any, where: Where, encoding: str, size: int = PIECE_CHARACTERS, errors: str = "surrogateescape"
) -> Iterator[str]:
    """Yields the text in pieces, with every line ended by one "\\n", the last line too."""
    text = io.TextIOWrapper(stream, encoding, errors)
    line = 1
    last = "\n"
    try:
        while piece := text.read(size):
            # Files that were joined with `cat` keep their byte-order marks, in the middle.
            if piece := piece.replace("\ufeff", ""):
                _require_text(piece, line, where, encoding)
                line += piece.count("\n")
                last = piece[-1]
                yield piece
    except UnicodeError as error:
        raise _not_text(where(line), f"the text from here on ({error})", encoding) from None
    if last != "\n":
        yield "\n"


def _require_text(piece: str, line: int, where: Where, encoding: str) -> None:
    if line == 1 and piece.startswith(_LFS_POINTER):
        raise InputError(f"{where(1)}: this is a Git LFS pointer, and not the data. Run `git lfs pull`.")
    if line == 1 and piece.startswith(codecs.BOM_UTF8.decode(encoding, "replace")):
        raise _not_text(where(1), "a file with UTF-8's byte-order mark", encoding)
    if piece.isascii() and "\0" not in piece:  # Much quicker than the search.
        return
    if found := _NOT_TEXT.search(piece):
        line += piece.count("\n", 0, found.start())
        raise _not_text(where(line), f"the byte 0x{ord(found[0]) & 0xFF:02x}", encoding)


def _not_text(place: str, what: str, encoding: str) -> NotTextError:
    return NotTextError(f"{place}: {what} is not {encoding} text.")


def lines_of(pieces: Iterable[str], where: Where) -> Iterator[str]:
    """Regroups pieces of text into lines, without their line ends."""
    unfinished: list[str] = []
    count = 0
    length = 0
    for piece in pieces:
        first, *others = piece.split("\n")
        unfinished.append(first)
        length += len(first)
        if length > MAX_RECORD_CHARACTERS:
            raise too_long(where(count + 1))
        if others:
            yield "".join(unfinished)
            yield from others[:-1]
            count += len(others)
            unfinished = others[-1:]
            length = len(others[-1])


def too_long(place: str) -> InputError:
    return InputError(
        f"{place}: a record is over {MAX_RECORD_CHARACTERS:,} characters long. "
        "Put each record on a line of its own, or save the text as plain .txt."
    )
