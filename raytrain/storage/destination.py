"""Writes a command's `--out`. A hidden receipt lists what raytrain wrote there, and nothing else is ever replaced."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from raytrain.errors import InputError
from raytrain.storage.location import Location
from raytrain.storage.records import Record

_RECEIPT = ".raytrain"
_CHUNK_BYTES = 64 << 20


class Receipt(Record):
    """The files that raytrain wrote to one destination."""

    files: list[tuple[str, str]]
    """Each one's path below the destination, which is empty for a lone file, and its SHA-256."""


class Destination:
    """A file or folder to write. The constructor refuses a place that is taken, so call it before the slow work."""

    def __init__(self, location: Location, overwrite: bool, is_folder: bool = False) -> None:
        self.location = location
        self._receipt = location / _RECEIPT if is_folder else location.parent / f".{location.name}{_RECEIPT}"
        self._earlier: dict[str, str] = {}
        info = location.info()
        if not info:
            return
        found = "folder" if info["type"] == "directory" else "file"
        wanted = "folder" if is_folder else "file"
        if found != wanted:
            raise InputError(f"{location} exists and is a {found}, but this writes a {wanted}. Name another in --out.")
        if not is_folder or location.names():
            self._earlier = self._earlier_files(overwrite)

    def write(self, content: bytes) -> None:
        with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
            draft = Location.of(scratch) / "draft"
            draft.write(content)
            self.publish(Path(draft.url))

    def publish(self, draft: Path) -> None:
        """Puts a copy of the file or folder in place of the earlier output. Other files in the folder stay."""
        drafted = _by_path(Location.of(draft))
        for path in drafted.keys() - self._earlier.keys():
            if self._at(path).info():
                raise _not_ours(self._at(path))
        digests = [(path, _sha256(file)) for path, file in drafted.items()]
        # With both on the receipt, a command that is cut short can be typed again.
        self._receipt.write(Receipt(files=[*self._earlier.items(), *digests]).to_bytes())
        # The largest goes first, so that a full disk is met while the earlier output is whole.
        for path in sorted(drafted, key=lambda path: -os.path.getsize(drafted[path].url)):
            self._at(path).copy_from(drafted[path])
        for path in self._earlier.keys() - drafted.keys():
            self._at(path).remove()
            if self.location.is_local:
                with suppress(OSError):  # The folder is not empty.
                    os.removedirs(self._at(path).parent.url)
        self._receipt.write(Receipt(files=digests).to_bytes())

    def _earlier_files(self, overwrite: bool) -> dict[str, str]:
        """Returns the digests of the earlier output's files by path, if they may all be replaced."""
        receipt = Receipt.read(self._receipt)
        if receipt is None:
            raise _not_ours(self.location)
        if not overwrite:
            raise InputError(f"{self.location} exists. Name another in --out, or pass --overwrite.")
        listed = {path for path, _ in receipt.files}
        earlier = {path: _sha256(file) for path, file in _by_path(self.location).items() if path in listed}
        for path, digest in earlier.items():
            if (path, digest) not in receipt.files:
                raise InputError(
                    f"{self._at(path)} has changed since raytrain wrote it, so it is not replaced. "
                    "Name another in --out, or move it away."
                )
        return earlier

    def _at(self, path: str) -> Location:
        return Location(self.location.url + path)


def _not_ours(location: Location) -> InputError:
    return InputError(
        f"{location} exists, and is no earlier output of raytrain's, so not even --overwrite replaces it. "
        "Name another in --out."
    )


def _by_path(location: Location) -> dict[str, Location]:
    return {file.url.removeprefix(location.url): file for file in location.files()}


def _sha256(file: Location) -> str:
    digest = hashlib.sha256()
    size = (file.info() or {}).get("size", 0)
    for start in range(0, size, _CHUNK_BYTES):
        digest.update(file.read_range(start, min(start + _CHUNK_BYTES, size)))
    return digest.hexdigest()
