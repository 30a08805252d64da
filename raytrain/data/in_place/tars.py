"""Tar shards in the WebDataset format: neighbouring files whose names agree up to the first dot are one sample."""

import contextlib
import gzip
import hashlib
import io
import itertools
import json
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from raytrain.data.files.sources import Source, is_clutter, scratch_folder
from raytrain.data.files.streams import open_seekable, packed_suffix, unpacked
from raytrain.data.images.pixels import SUFFIXES
from raytrain.data.in_place.samples import DamagedSample, EncodedImage, Extent, Fields, Piece, Row, StoredSample
from raytrain.errors import InputError
from raytrain.storage.location import Location

PIECE_BYTES = 4 << 20
PIECE_SAMPLES = 1024
MAX_SAMPLE_BYTES = 1 << 30

_NAME = re.compile(r"(?!__[^/]*__(?:$|/))((?:.*/)?[^./]+)\.([^/]*)")
# The fields of a tar header.
_PATH = slice(0, 100)
_SIZE = slice(124, 136)
_TYPE = slice(156, 157)
_DAMAGE = (ValueError, OSError, EOFError, RecursionError, zlib.error, zipfile.BadZipFile)
# By extension, as the webdataset library decodes them. A pickle stays bytes, like all that is not named here.
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys((suffix[1:] for suffix in SUFFIXES), EncodedImage),
    **dict.fromkeys(("txt", "text", "transcript"), bytes.decode),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), int),
    **dict.fromkeys(("json", "jsn"), json.loads),
    "npy": lambda content: np.lib.format.read_array(io.BytesIO(content)),
    "npz": lambda content: dict(np.lib.npyio.NpzFile(io.BytesIO(content))),
}


class _Member(NamedTuple):
    """A member is one file of a sample. It lies from `start` to `stop` with its headers."""

    key: str
    field: str
    content: bytes
    start: int
    stop: int


def scan(file: Source) -> Iterator[StoredSample | Extent]:
    """Yields a shard's samples, and after those of each piece its extent. A compressed shard is one piece."""
    if not packed_suffix(file.location.url):
        with open_seekable(file.location, file.size) as stream:
            yield from _scan(stream, str(file), is_cut=True)
        return
    with scratch_folder() as scratch:
        _unpack(file.location, scratch / "shard")
        with (scratch / "shard").open("rb") as stream:
            for found in _scan(stream, str(file), is_cut=False):
                yield found._replace(start=0, stop=file.size) if isinstance(found, Extent) else found


def copy_piece(piece: Piece, path: Path) -> None:
    """Writes a piece as plain tar. Its samples are checked as they are read."""
    if packed_suffix(piece.shard.url):
        _unpack(piece.shard, path)
    else:
        path.write_bytes(piece.shard.read_range(piece.extent.start, piece.extent.stop))


def sample_in(content: bytes, piece: Piece, row: Row) -> StoredSample | None:
    """The sample that these bytes hold, or None if it is not the one that was counted."""
    for parse in (_plain_members, _any_members):
        with contextlib.suppress(tarfile.TarError, InputError, ValueError):
            if (members := list(parse(content))) and _checksum(members) == row.checksum:
                return _stored(members, piece.shard.url, row)
    return None


def _plain_members(content: bytes) -> Iterator[_Member]:
    """Reads only each header's name and size. tarfile takes longer than a small image takes to decode."""
    start = 0
    while start < len(content):
        header = content[start : start + tarfile.BLOCKSIZE]
        size = abs(int(header[_SIZE].rstrip(b"\0"), 8))
        first = start + tarfile.BLOCKSIZE
        stop = first + size + -size % tarfile.BLOCKSIZE
        if header[_TYPE] == tarfile.REGTYPE and (parts := _NAME.fullmatch(header[_PATH].rstrip(b"\0").decode())):
            yield _Member(parts[1], parts[2].lower(), content[first : first + size], start, stop)
        start = stop


def _any_members(content: bytes) -> Iterator[_Member]:
    with tarfile.TarFile(fileobj=io.BytesIO(content)) as tar:
        yield from _members(tar)


def _scan(stream: IO[bytes], name: str, is_cut: bool) -> Iterator[StoredSample | Extent]:
    start = 0
    stop = 0
    count = 0
    digest = hashlib.sha256()
    for members in _samples(stream, name):
        if is_cut and (count == PIECE_SAMPLES or stop - start >= PIECE_BYTES):
            yield Extent(start, stop, digest.digest())
            count = 0
            digest = hashlib.sha256()
        if is_cut and not count:
            start = members[0].start
        stop = members[-1].stop
        count += 1
        if stop - members[0].start > MAX_SAMPLE_BYTES:
            raise _too_large(f"{name}, sample {members[0].key},")
        row = Row(members[0].start - start, stop - members[0].start, _checksum(members))
        digest.update(repr(row).encode())
        for member in members:
            digest.update(member.content)
        yield _stored(members, name, row)
    if count:
        yield Extent(start, stop, digest.digest())


def _samples(stream: IO[bytes], name: str) -> Iterator[list[_Member]]:
    fields_seen: dict[str, set[str]] = {}
    place = "from its start"
    try:
        with tarfile.TarFile(fileobj=stream) as tar:
            for key, run in itertools.groupby(_members(tar, name), lambda member: member.key):
                members = list(run)
                fields = {member.field for member in members}
                if fields_seen.setdefault(key, fields).isdisjoint(fields):
                    raise InputError(
                        f"The files of the sample {key} are not next to each other in {name}. Pack it with "
                        "`tar --sort=name`."
                    )
                place = f"after the sample {key}"
                yield members
            stream.seek(tar.offset)  # tarfile takes a damaged or missing header for the end.
            if stream.read(2 * tarfile.BLOCKSIZE) not in (bytes(tarfile.BLOCKSIZE), bytes(2 * tarfile.BLOCKSIZE)):
                raise tarfile.ReadError("a header is damaged or cut off")
    except tarfile.TarError as error:
        raise InputError(
            f"{name} cannot be read as tar {place}: {error}. Write or copy it again, or leave it out. If it is "
            "compressed, its name must say so."
        ) from None


def _members(tar: Any, name: str = "") -> Iterator[_Member]:
    for info in iter(tar.next, None):
        parts = _NAME.fullmatch(info.name)
        if not parts or is_clutter(info.name.removeprefix("./")) or info.isdir():
            continue
        if not info.isreg():
            raise InputError(
                f"{info.name} is only a link in {name}. Pack it with `tar --dereference --hard-dereference`."
            )
        if info.size > MAX_SAMPLE_BYTES:
            raise _too_large(f"{info.name} in {name}")
        yield _Member(parts[1], parts[2].lower(), tar.extractfile(info).read(), info.offset, tar.offset)


def _too_large(what: str) -> InputError:
    return InputError(f"{what} has over {MAX_SAMPLE_BYTES >> 30} GiB. Cut it into smaller samples.")


def _checksum(members: list[_Member]) -> int:
    checksum = 0
    for member in members:
        checksum = zlib.crc32(member.content, zlib.crc32(ascii((member.key, member.field)).encode(), checksum))
    return checksum


def _stored(members: list[_Member], url: str, row: Row) -> StoredSample:
    content = [member.content for member in members]
    return StoredSample(f"sample {members[0].key}", row, content, partial(_decode, members, url))


def _decode(members: list[_Member], url: str) -> Fields:
    fields: Fields = {"__key__": members[0].key, "__url__": url}
    for member in members:
        if member.field in fields:
            raise DamagedSample(f"has the field {member.field} twice")
        extension = member.field.removesuffix(".gz").rpartition(".")[2]
        try:
            content = gzip.decompress(member.content) if member.field.endswith(".gz") else member.content
            fields[member.field] = _DECODERS.get(extension, bytes)(content)
        except _DAMAGE as error:
            raise DamagedSample(f"has a field {member.field} that cannot be read: {str(error)[:200]}") from None
    return fields


def _unpack(shard: Location, path: Path) -> None:
    with scratch_folder() as scratch:
        packed = Path(shard.url) if shard.is_local else scratch / "packed"
        if not shard.is_local:
            shard.download(packed)
        with unpacked(packed, str(shard)) as stream, path.open("wb") as copy:
            shutil.copyfileobj(stream, copy)
