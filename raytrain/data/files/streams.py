"""Streams of a file's bytes: all of them, decompressed as its name says, or only a range."""

import contextlib
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from raytrain.errors import InputError
from raytrain.storage.compression import COMPRESSIONS, UNPACKING_ERRORS, open_unpacked
from raytrain.storage.location import Location

_RANGE_BYTES = 1 << 24


def packed_suffix(name: str) -> str:
    """The ending of a file's name or URL that gives its compression, or "" if it has none."""
    path = re.sub(r"^(https?://[^?]*)\?.*", r"\1", name).lower()
    return next(filter(path.endswith, COMPRESSIONS), "")


@contextlib.contextmanager
def unpacked(path: Path, name: str) -> Iterator[IO[bytes]]:
    """Opens a file to read. `path` may be a copy, so `name` gives the compression and is shown in messages."""
    suffix = packed_suffix(name)
    try:
        with open_unpacked(path, suffix) as stream:
            yield stream
    except UNPACKING_ERRORS as error:
        if reason := getattr(error, "strerror", None):
            raise InputError(f"Cannot read {name}: {reason}. Check the path and its permissions.") from None
        raise InputError(
            f"Cannot unpack {name}: {error}. If it is unpacked already, or compressed in another way, "
            f"correct the {suffix} in its name. Otherwise download it again."
        ) from None


class Ranges(io.RawIOBase):
    """A file of `size` bytes that can seek, and whose bytes come from a function of their start and stop."""

    def __init__(self, read_range: Callable[[int, int], bytes], size: int) -> None:
        self._read_range = read_range
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._size, self._position + len(buffer))
        content = self._read_range(self._position, stop) if stop > self._position else b""
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def open_seekable(location: Location, size: int) -> IO[bytes]:
    """Opens a file where it is, and fetches large ranges of it as they are read."""
    return io.BufferedReader(Ranges(location.read_range, size), _RANGE_BYTES)


class ByteRange(io.BufferedIOBase):
    """A stream over one range of a file, which fetches the bytes only as they are read."""

    def __init__(self, location: Location, start: int, stop: int) -> None:
        self._location = location
        self._position = start
        self._stop = stop

    def readable(self) -> bool:
        return True

    def read1(self, size: int = -1) -> bytes:
        stop = self._stop if size < 0 else min(self._stop, self._position + size)
        content = self._location.read_range(self._position, stop) if stop > self._position else b""
        if len(content) != stop - self._position:
            raise InputError(f"{self._location} changed while it was being read. Run this again once it is complete.")
        self._position = stop
        return content
