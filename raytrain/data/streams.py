"""A file's bytes as a stream: unpacked if its name says that they are compressed, or only a range of them."""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from raytrain.errors import InputError
from raytrain.storage.compression import COMPRESSIONS, UNPACKING_ERRORS, open_unpacked
from raytrain.storage.location import Location

_RANGE_BYTES = 1 << 22


def packed_suffix(name: str) -> str:
    """The ending of a file's name or URL that gives its compression, or "" if it has none."""
    path = re.sub(r"^(https?://[^?]*)\?.*", r"\1", name).lower()
    return next(filter(path.endswith, COMPRESSIONS), "")


@contextlib.contextmanager
def unpacked(path: Path, name: str) -> Iterator[IO[bytes]]:
    """`name` is the file's own name, for its compression and for messages. `path` may be a copy."""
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


def byte_range(location: Location, start: int, stop: int) -> IO[bytes]:
    return io.BufferedReader(_Range(location, start, stop), _RANGE_BYTES)


class _Range(io.RawIOBase):
    """Fetches the bytes as they are asked for."""

    def __init__(self, location: Location, start: int, stop: int) -> None:
        self._location = location
        self._at = start
        self._stop = stop

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if (stop := min(self._stop, self._at + len(buffer))) <= self._at:
            return 0
        if len(content := self._location.read_range(self._at, stop)) != stop - self._at:
            raise InputError(f"{self._location} changed while it was being read. Run this again once it is complete.")
        buffer[: len(content)] = content
        self._at = stop
        return len(content)
