"""One rank's part of a sharded checkpoint: which rows it writes, how they become pieces, and which rows it reads."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from raytrain.deferred import ALL
from raytrain.engine.checkpoint.weights import TensorFile, entry_of, hashed
from raytrain.engine.distributed.group import Group
from raytrain.engine.sharding.shards import ModelShards
from raytrain.heap import return_freed_memory
from raytrain.nested import Tensors
from raytrain.optim.gradients import whole_shape
from raytrain.runs.checkpoints import AVERAGE_FILE, MODEL_FILE, OPTIMIZER_FILE, TASK_FILE
from raytrain.runs.pieces import (
    PIECE_BYTES,
    Extent,
    Part,
    Piece,
    TensorIndex,
    block_checksums,
    part_name,
    piece_name,
    weights_digest,
)
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedFileError
from raytrain.stored_tensors import open_tensors, read_rows

SHARDED_FILES = (MODEL_FILE, AVERAGE_FILE, OPTIMIZER_FILE, TASK_FILE)
_HEADER_BYTES = 128  # Beside its name, the most that a tensor adds to a piece's header.


class _Cut(NamedTuple):
    """Is what one piece holds of a tensor, from byte `start` of the whole."""

    values: Tensor
    start: int


class PartSnapshot:
    """Holds this rank's pieces in host memory, which is kept for the next save. Rank 0 also has what is not sharded."""

    def __init__(self, shards: ModelShards) -> None:
        self._shards = shards
        self._contents: dict[str, TensorFile] = {}
        self._part = Part(files={})

    @property
    def size(self) -> int:
        return sum(len(file.content) for file in self._contents.values())

    def fill(self, files: Mapping[str, Tensors]) -> None:
        rank = self._shards.group.rank
        earlier = self._contents
        if not earlier:  # Pieces are too large to fill the gaps that the first steps have left.
            return_freed_memory()
        self._contents = {}
        self._part = Part(files={file: TensorIndex() for file in files})
        for file, index in self._part.files.items():
            for number, cuts in enumerate(_packed(self._own_cuts(file, files[file], index))):
                name = piece_name(file, rank, number)
                content = earlier.pop(name, None) or TensorFile()
                content.fill({key: cut.values for key, cut in cuts.items()})
                extents = {
                    key: Extent(start, values.nbytes, content.offsets[key]) for key, (values, start) in cuts.items()
                }
                index.pieces.append(Piece(name=name, size=len(content.content), extents=extents))
                self._contents[name] = content

    def files(self) -> dict[str, bytes | bytearray]:
        """Takes the checksums, and returns the pieces followed by the part that lists them."""
        pieces: dict[str, bytes | bytearray] = {name: file.content for name, file in self._contents.items()}
        for index in self._part.files.values():
            for piece in index.pieces:
                piece.blocks = block_checksums(pieces[piece.name])
        return pieces | {part_name(self._shards.group.rank): self._part.to_bytes()}

    def weights_sha256(self, weights: Tensors) -> str | None:
        """Passes the model through rank 0 a tensor at a time, and returns its digest there. All ranks must call it."""
        shards = self._shards

        def whole(name: str) -> Tensor:
            parameter = shards.parameters.get(name)
            return weights[name] if parameter is None else shards.gather(parameter, weights[name])

        if shards.group.rank == 0:
            return weights_digest(hashed(name, whole(name).cpu()) for name in sorted(weights))
        for name in sorted(weights):
            whole(name)
        return None

    def _own_cuts(self, file: str, tensors: Tensors, index: TensorIndex) -> Iterator[tuple[str, _Cut]]:
        """Yields what this rank writes of a file. On rank 0 it also describes the whole tensors in the `index`."""
        is_first = self._shards.group.rank == 0
        stored_as: dict[Tensor, str] = {}
        for key, tensor in tensors.items():
            parameter = parameter_of(self._shards, file, key)
            if parameter is None:
                if is_first:
                    index.tensors[key] = entry_of(tensor.dtype, tensor.shape)
                    yield key, _Cut(tensor, 0)
            elif file != OPTIMIZER_FILE and stored_as.setdefault(parameter, key) != key:
                if is_first:
                    index.aliases[key] = stored_as[parameter]
            else:
                shape = whole_shape(parameter)
                if is_first:
                    index.tensors[key] = entry_of(tensor.dtype, shape)
                yield key, _Cut(tensor, self._shards.rows(parameter).start * math.prod(shape[1:]) * tensor.itemsize)


class PartReader:
    """Reads a checkpoint's file of tensors into this rank's memory. Of what is sharded, it reads only its own rows."""

    def __init__(self, shards: ModelShards | None, group: Group) -> None:
        self._shards = shards
        self._group = group

    def __call__(self, file: str, content: bytes) -> Tensors:
        """All ranks must call it. If one of them finds a damaged piece, all raise."""
        tensors = open_tensors(content)
        rows = {key: self._rows(file, key, tensor) for key, tensor in tensors.items()}
        index = TensorIndex.unpack(content)
        if index is None:
            return read_rows(tensors, rows, is_remote=False)
        damage = None
        try:
            with self._group.tracker.doing("storing"):
                tensors = read_rows(tensors, rows, is_remote=not Location(index.folder or "").is_local)
        except DamagedFileError as error:
            damage = error
        if first := self._group.broadcast_object(self._group.reduce_object(damage, lambda left, right: left or right)):
            raise first
        return tensors

    def _rows(self, file: str, key: str, tensor: Tensor) -> slice:
        """A tensor that does not have the whole shape is left as it is: a dry run keeps each rank's own rows."""
        parameter = parameter_of(self._shards, file, key) if self._shards else None
        if self._shards is None or parameter is None or tensor.shape != whole_shape(parameter):
            return ALL
        return self._shards.rows(parameter)


def parameter_of(shards: ModelShards, file: str, key: str) -> Tensor | None:
    """Returns the sharded parameter that a stored tensor is cut like, if there is one."""
    if file == OPTIMIZER_FILE:
        name, _, entry = key.partition("/")[2].rpartition("/")
        return None if entry == "step" else shards.parameters.get(name)
    return shards.parameters.get(key) if file in SHARDED_FILES else None


def _packed(cuts: Iterator[tuple[str, _Cut]]) -> Iterator[dict[str, _Cut]]:
    """Groups tensors into pieces. One that is too large for a piece is flattened, and fills several."""
    piece: dict[str, _Cut] = {}
    filled = 0
    for key, (tensor, start) in cuts:
        overhead = 6 * len(key) + _HEADER_BYTES  # JSON may escape every character.
        most = (PIECE_BYTES - overhead) // tensor.itemsize
        parts = torch.split(tensor.detach().reshape(-1), most) if tensor.numel() > most else [tensor]
        for number, values in enumerate(parts):
            if piece and filled + overhead + values.nbytes > PIECE_BYTES:
                yield piece
                piece = {}
                filled = 0
            piece[key] = _Cut(values, start + number * most * tensor.itemsize)
            filled += overhead + values.nbytes
    if piece:
        yield piece
