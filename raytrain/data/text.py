"""Reads text in pieces of a fixed size, whatever its compression, encoding and line ends."""

import codecs
import io
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from raytrain.data.streams import unpacked
from raytrain.errors import InputError

PIECE_BYTES = 1 << 20
MAX_RECORD_CHARACTERS = 1 << 26

# UTF-32's marks begin with UTF-16's, so they go first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_BINARY = (b"PK\x03\x04", b"PAR1\x15", b"ARROW1\0", b"%PDF-", b"7z\xbc\xaf", b"Rar!\x1a", b"\xd0\xcf\x11\xe0")
_LFS_POINTER = b"version https://git-lfs."

Where = Callable[[int], str]
"""From a line or row of a stream to its place in a message."""


def read_text(
    path: Path, name: str, encoding: str, piece_bytes: int = PIECE_BYTES, errors: str = "strict"
) -> Iterator[str]:
    """`name` is the file's name in messages."""
    with unpacked(path, name) as stream:
        yield from decode(stream, lambda line: f"{name}:{line}", encoding, piece_bytes=piece_bytes, errors=errors)


def decode(
    stream: IO[bytes],
    where: Where,
    encoding: str,
    offset: int = 0,
    piece_bytes: int = PIECE_BYTES,
    errors: str = "strict",
) -> Iterator[str]:
    """The text, with every line ended by one "\\n", the last line too. `offset` is the stream's place in its file."""
    raw = stream.read(max(512, piece_bytes))
    if not offset:
        require_text(raw, where)
    mark = next((mark for mark in MARKS if raw.startswith(mark)), b"")
    encoding = MARKS.get(mark, {"utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(encoding, encoding))
    decoder = codecs.getincrementaldecoder(encoding)(errors)
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, last = 1, "\n"
    while True:
        offset += len(raw)
        try:
            text = newlines.decode(decoder.decode(raw, final=not raw), final=not raw)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding, "ignore").count("\n")
            raise InputError(
                f"{where(line)}: the byte 0x{error.object[error.start]:02x} at offset "
                f"{offset - len(error.object) + error.start} is not {encoding}. "
                "Set data.encoding to the file's encoding, such as cp1252 or cp1251, or save the file as UTF-8."
            ) from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(
                f"{where(line)}: this has a NUL character, so it is not {encoding} text. "
                "If it is UTF-16, set data.encoding=utf-16-le or utf-16-be."
            )
        line += text.count("\n")
        # Files that were joined with `cat` keep their marks, in the middle.
        if text := text.replace("\ufeff", ""):
            last = text[-1]
            yield text
        if not raw:
            break
        raw = stream.read(piece_bytes)
    if last != "\n":
        yield "\n"


def require_text(start: bytes, where: Where) -> None:
    if start.startswith(_LFS_POINTER):
        raise InputError(f"{where(1)}: this is a Git LFS pointer, and not the data. Run `git lfs pull`.")
    if start.startswith(_BINARY) or start[257:262] == b"ustar":
        raise InputError(f"{where(1)}: this is an archive or a binary file. Unpack it, or save it as plain text.")


def lines_of(pieces: Iterable[str], where: Where) -> Iterator[str]:
    """Without their line ends."""
    unfinished: list[str] = []
    count = length = 0
    for piece in pieces:
        first, *others = piece.split("\n")
        unfinished.append(first)
        if (length := length + len(first)) > MAX_RECORD_CHARACTERS:
            raise InputError(
                f"{where(count + 1)}: a record is over {MAX_RECORD_CHARACTERS:,} characters long. "
                "Put each record on a line of its own, or save the text as plain .txt."
            )
        if others:
            yield "".join(unfinished)
            yield from others[:-1]
            unfinished, count, length = [others[-1]], count + len(others), len(others[-1])
