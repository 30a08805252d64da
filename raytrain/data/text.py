"""Reads a text file in pieces of a fixed size, whatever its encoding and line ends."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path

from raytrain.errors import InputError

PIECE_BYTES = 1 << 20

# UTF-32's marks begin with UTF-16's, so they go first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_PACKED = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY", b"PAR1", b"ARROW1", b"%PDF-")


def read_text(path: Path, name: str, encoding: str, piece_bytes: int = PIECE_BYTES) -> Iterator[str]:
    """The text, with every line ended by one "\\n", the last line too. `name` is the file's name in messages."""
    last = "\n"
    try:
        with path.open("rb") as file:
            for piece in _decode(file, name, encoding, piece_bytes):
                last = piece[-1]
                yield piece
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}. Check the path and its permissions.") from None
    if last != "\n":
        yield "\n"


def _decode(file: io.BufferedReader, name: str, encoding: str, piece_bytes: int) -> Iterator[str]:
    start = file.read(8)
    if start.startswith(_PACKED):
        raise InputError(f"{name} is a compressed or binary file. Unpack it, or save it as plain text.")
    mark = next((mark for mark in _MARKS if start.startswith(mark)), b"")
    encoding = _MARKS.get(mark, {"utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(encoding, encoding))
    file.seek(len(mark))
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    while True:
        raw = file.read(piece_bytes)
        try:
            text = newlines.decode(decoder.decode(raw, final=not raw), final=not raw)
        except UnicodeDecodeError as error:
            offset = file.tell() - len(error.object) + error.start
            line += error.object[: error.start].decode(encoding, "ignore").count("\n")
            raise InputError(
                f"{name}:{line}: the byte 0x{error.object[error.start]:02x} at offset {offset} is not {encoding}. "
                "Set data.encoding to the file's encoding, such as cp1252 or cp1251, or save the file as UTF-8."
            ) from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(
                f"{name}:{line}: this has a NUL character, so it is not {encoding} text. "
                "If it is UTF-16, set data.encoding=utf-16-le or utf-16-be."
            )
        line += text.count("\n")
        # Files that were joined with `cat` keep their marks, in the middle.
        if text := text.replace("\ufeff", ""):
            yield text
        if not raw:
            return
