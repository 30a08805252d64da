"""A file's bytes as a stream: unpacked if they are compressed, or only a range of them."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from raytrain.errors import InputError
from raytrain.storage.location import Location

PACKED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": lambda file: gzip.GzipFile(fileobj=file),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda file: pa.CompressedInputStream(file, "zstd"),
    rb"BZh\d(1AY&SY|\x17rE8P)": bz2.BZ2File,
    rb"\xfd7zXZ": lzma.LZMAFile,
}
_RANGE_BYTES = 1 << 22


def unpacker(start: bytes) -> Callable[[Any], Any] | None:
    """By content, because browsers unpack a download and leave its name."""
    return next((unpack for magic, unpack in _UNPACKERS.items() if re.match(magic, start)), None)


@contextlib.contextmanager
def unpacked(path: Path, name: str) -> Iterator[IO[bytes]]:
    """`name` is the file's name in messages."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}. Check the path and its permissions.") from None
    with file:
        unpack = unpacker(file.peek(16))
        yield io.BufferedReader(_Unpacking(unpack(file), name)) if unpack else file


def byte_range(location: Location, start: int, stop: int) -> IO[bytes]:
    return io.BufferedReader(_Range(location, start, stop), _RANGE_BYTES)


class _Unpacking(io.RawIOBase):
    def __init__(self, stream: Any, name: str) -> None:
        self._stream, self._name = stream, name

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return int(self._stream.readinto(buffer))
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise InputError(f"Cannot unpack {self._name}: {error}. Download or compress it again.") from None


class _Range(io.RawIOBase):
    def __init__(self, location: Location, start: int, stop: int) -> None:
        self._location, self._at, self._stop = location, start, stop

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if (stop := min(self._stop, self._at + len(buffer))) <= self._at:
            return 0
        if len(content := self._location.read_range(self._at, stop)) != stop - self._at:
            raise InputError(f"{self._location} changed while it was being read. Run this again once it is complete.")
        buffer[: len(content)], self._at = content, stop
        return len(content)
