"""Finds tensors in stored safetensors files, and reads any range of one without loading the rest.

A sharded run stores each file of tensors as pieces, which its ranks write. A piece has a checksum for each block, so a
rank can check just what it reads, wherever a resize has moved the cuts.
"""

import hashlib
import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from raytrain.errors import StorageError
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedFileError, Record

PIECE_BYTES = 64_000_000
PIECE_NAME = re.compile(r"\w+-\d{5}-\d{5}\.safetensors")
PART_NAME = re.compile(r"part-\d+\.json")

_BLOCK_BYTES = 1 << 18
_READ_BYTES = 1 << 24
_CACHED_BLOCKS = 128
_LARGEST_HEADER = 100_000_000  # As in the safetensors library.
_INDEX_MARK = b"index of "  # Read as the length of a header, this is far beyond that.
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}

Buffer = bytes | bytearray | memoryview


class TensorEntry(Record):
    """Describes a whole tensor, with its type as torch names it."""

    dtype: str
    shape: list[int]


class Extent(NamedTuple):
    """Says that a piece has `size` bytes of a tensor, from its byte `start`, at the piece's byte `offset`."""

    start: int
    size: int
    offset: int


class Piece(Record):
    """Describes one safetensors file, which holds a range of each of some tensors."""

    name: str
    size: int
    extents: dict[str, Extent]
    blocks: list[str] = []
    """The SHA-256 of each 256 KiB. A file that has been checked as a whole needs none."""


class TensorIndex(Record):
    """Lists the tensors of one of a checkpoint's files, and the pieces that hold them.

    Packed, it stands in for that file's content, so a checkpoint of any size can be passed around as small files.
    """

    tensors: dict[str, TensorEntry] = {}
    aliases: dict[str, str] = {}
    """For each further name of a tied tensor, the one that it is stored under."""
    pieces: list[Piece] = []
    folder: str | None = None
    """Where the pieces are. It is not stored, since a run may be moved."""

    @classmethod
    def joined(cls, parts: Iterable[Self], folder: Location) -> Self:
        index = cls(folder=folder.url)
        for part in parts:
            index.tensors |= part.tensors
            index.aliases |= part.aliases
            index.pieces += part.pieces
        return index

    @classmethod
    def of_file(cls, file: Location) -> Self:
        """Reads the header of a plain safetensors file. Raises ValueError if the file is not a whole one."""
        size = (file.info() or {}).get("size") or 0
        length = int.from_bytes(file.read_range(0, 8), "little")
        if not 0 < length <= min(size - 8, _LARGEST_HEADER):
            raise ValueError("it has no safetensors header")
        entries = json.loads(file.read_range(8, 8 + length))
        entries.pop("__metadata__", None)
        tensors = {}
        extents = {}
        for name, entry in entries.items():
            start, stop = entry["data_offsets"]
            if not 0 <= start <= stop <= size - 8 - length:
                raise ValueError("it is cut short")
            if entry["dtype"] not in _DTYPES:
                raise ValueError(f"it has tensors of the type {entry['dtype']}")
            tensors[name] = TensorEntry(dtype=_DTYPES[entry["dtype"]], shape=entry["shape"])
            extents[name] = Extent(0, stop - start, 8 + length + start)
        return cls(tensors=tensors, pieces=[Piece(name=file.name, size=size, extents=extents)], folder=file.parent.url)

    @classmethod
    def unpack(cls, content: bytes) -> Self | None:
        """Returns None for content that is a file itself."""
        return cls.model_validate_json(content[len(_INDEX_MARK) :]) if content.startswith(_INDEX_MARK) else None

    def pack(self) -> bytes:
        return _INDEX_MARK + self.model_dump_json().encode()

    def location(self, piece: Piece) -> Location:
        assert self.folder
        return Location(self.folder) / piece.name


class Part(Record):
    """Lists what one rank has written for a checkpoint, by the file that it belongs to. The rank writes it last."""

    files: dict[str, TensorIndex]

    def to_bytes(self) -> bytes:
        return self.model_dump_json(exclude_none=True).encode() + b"\n"


def part_name(rank: int) -> str:
    return f"part-{rank}.json"


def piece_name(file: str, rank: int, number: int) -> str:
    return f"{file.removesuffix('.safetensors')}-{rank:05d}-{number:05d}.safetensors"


def block_checksums(content: Buffer) -> list[str]:
    view = memoryview(content)
    starts = range(0, len(view), _BLOCK_BYTES)
    return [hashlib.sha256(view[start : start + _BLOCK_BYTES]).hexdigest() for start in starts]


def file_chunks(file: Location, size: int) -> Iterator[bytes]:
    for start in range(0, size, _READ_BYTES):
        yield file.read_range(start, min(size, start + _READ_BYTES))


def weights_digest(tensors: Iterable[tuple[str, TensorEntry, Iterable[Buffer]]]) -> str:
    """Hashes names, types, shapes and bytes into a `weights_sha256`. The tensors must come sorted by name."""
    digest = hashlib.sha256()
    for name, entry, chunks in tensors:
        digest.update(json.dumps([name, f"torch.{entry.dtype}", entry.shape]).encode())
        for chunk in chunks:
            digest.update(chunk)
    return digest.hexdigest()


class PieceReader:
    """Reads the tensors of an index, and checks each block that it touches."""

    def __init__(self, index: TensorIndex) -> None:
        self.index = index
        self._places: dict[str, list[tuple[Extent, Piece]]] = defaultdict(list)
        for piece in index.pieces:
            for name, extent in piece.extents.items():
                self._places[name].append((extent, piece))
        self._edges: dict[tuple[str, int], bytes] = {}
        """Blocks in which a recent read began or ended. The next tensor usually has the rest."""

    def read(self, name: str, start: int = 0, stop: float = math.inf) -> Iterator[Buffer]:
        """Yields a tensor's bytes from `start` to `stop`, in order."""
        for extent, piece in sorted(self._places[self.index.aliases.get(name, name)], key=lambda place: place[0]):
            first = max(start - extent.start, 0) + extent.offset
            last = int(min(stop - extent.start, extent.size)) + extent.offset
            for position in range(first, last, _READ_BYTES):
                yield from self._read_piece(piece, position, min(last, position + _READ_BYTES))

    def check(self) -> None:
        """Reads all of every piece, and raises if one is not as it was written."""
        for piece in self.index.pieces:
            file = self.index.location(piece)
            if (file.info() or {}).get("size") != piece.size:
                raise _damage(file)
            found = itertools.chain.from_iterable(map(block_checksums, file_chunks(file, piece.size)))
            if piece.blocks and list(found) != piece.blocks:
                raise _damage(file)

    def weights_sha256(self) -> str:
        index = self.index
        names = sorted([*index.tensors, *index.aliases])
        return weights_digest((name, index.tensors[index.aliases.get(name, name)], self.read(name)) for name in names)

    def _read_piece(self, piece: Piece, start: int, stop: int) -> Iterator[Buffer]:
        if not piece.blocks:
            yield self._fetch(piece, start, stop)
            return
        numbers = range(start // _BLOCK_BYTES, math.ceil(stop / _BLOCK_BYTES))
        for number, block in zip(numbers, self._blocks(piece, numbers), strict=True):
            yield block[max(start - number * _BLOCK_BYTES, 0) : stop - number * _BLOCK_BYTES]

    def _blocks(self, piece: Piece, numbers: range) -> list[Buffer]:
        edges = {numbers[0], numbers[-1]}
        blocks: dict[int, Buffer] = {edge: block for edge in edges if (block := self._edges.get((piece.name, edge)))}
        if missing := [number for number in numbers if number not in blocks]:
            stop = min(piece.size, (missing[-1] + 1) * _BLOCK_BYTES)
            content = memoryview(self._fetch(piece, missing[0] * _BLOCK_BYTES, stop))
            if block_checksums(content) != piece.blocks[missing[0] : missing[-1] + 1]:
                raise _damage(self.index.location(piece))
            blocks |= {number: content[at * _BLOCK_BYTES :][:_BLOCK_BYTES] for at, number in enumerate(missing)}
        recent = self._edges | {(piece.name, edge): bytes(blocks[edge]) for edge in edges}
        self._edges = dict(list(recent.items())[-_CACHED_BLOCKS:])  # A new dict, since several threads may read.
        return [blocks[number] for number in numbers]

    def _fetch(self, piece: Piece, start: int, stop: int) -> bytes:
        file = self.index.location(piece)
        try:
            content = file.read_range(start, stop)
        except StorageError:
            if (file.info() or {}).get("size") == piece.size:
                raise
            raise _damage(file) from None
        if len(content) != stop - start:
            raise _damage(file)
        return content


def _damage(file: Location) -> DamagedFileError:
    problem = "does not match its checksum." if file.info() else "is missing."
    return DamagedFileError(file, problem, "Restore it from a copy, or use another checkpoint.")
