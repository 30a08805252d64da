"""Reads samples by their rows in the index: from a local tar shard itself, or else from the node's copy of a piece."""

import functools
import os
from pathlib import Path

import numpy as np

from raytrain.config.in_place import InPlaceSettings
from raytrain.data.arrays import Columns, ragged
from raytrain.data.files.sources import scratch_folder
from raytrain.data.files.streams import packed_suffix
from raytrain.data.in_place import parquet, tars
from raytrain.data.in_place.samples import Extent, Piece, Row, StoredSample
from raytrain.data.prepared.cache import ShardCache
from raytrain.data.prepared.dataset import Dataset
from raytrain.storage.location import Location

_OPEN_ROW_GROUPS = 64
_REMEMBERED_PIECES = 1 << 13


def piece_at(pieces: Columns, index: int, shard: Location) -> Piece:
    values = (pieces[name][index] for name in Extent._fields)
    return Piece(shard, Extent._make(value.tobytes() if value.ndim else int(value) for value in values))


class PieceTable:
    """This finds pieces by their numbers in a data set's index, and remembers those in use."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._piece = functools.lru_cache(_REMEMBERED_PIECES)(self._look_up)

    def with_pieces(self, rows: Columns) -> Columns:
        """Puts each row's Piece in the place of its number."""
        return {**rows, "piece": ragged(map(self._piece, rows["piece"].tolist()))}

    def _look_up(self, number: int) -> Piece:
        assert self._dataset.pieces is not None
        row = self._dataset.pieces.take(np.array([number]))
        return piece_at(row, 0, Location(self._dataset.sources[row["shard"][0]]))


def first_changed(old: Dataset, new: Dataset) -> Location | None:
    """The first of the new data's shards that differs from the one in its place in the old."""
    assert old.pieces is not None
    assert new.pieces is not None
    shared = min(len(old.pieces), len(new.pieces))
    differs = (old.pieces.column("sha256")[:shared] != new.pieces.column("sha256")[:shared]).any(1)
    shards = [dataset.pieces.column("shard") for dataset in (old, new) if dataset.pieces]
    first = int(differs.argmax()) if differs.any() else shared
    shard = min((int(numbers[first]) for numbers in shards if first < len(numbers)), default=len(new.sources))
    return Location(new.sources[shard]) if shard < len(new.sources) else None


class PieceReader:
    """A worker calls `fetch` ahead of need. It or its forked loaders then call `read`, which takes no lock."""

    def __init__(self, settings: InPlaceSettings) -> None:
        self._is_parquet = settings.kind == "parquet"
        self._image_column = settings.image_column
        self.cache = ShardCache(settings.cache_gb * 2**30)
        self._copy_of = functools.lru_cache(_REMEMBERED_PIECES)(self._path_in_cache)
        self._row_group = functools.lru_cache(_OPEN_ROW_GROUPS)(self._open_row_group)

    def needs_copy(self, piece: Piece) -> bool:
        return self._is_parquet or not piece.shard.is_local or bool(packed_suffix(piece.shard.url))

    def fetch(self, piece: Piece) -> None:
        """Makes sure that the cache has the piece, and marks it as just used."""
        fill = functools.partial(parquet.copy_piece if self._is_parquet else tars.copy_piece, piece)
        is_sound = parquet.is_sound if self._is_parquet else Path.exists
        with self.cache.holding(self._copy_of(piece.extent.sha256).name, piece.extent.size, fill, is_sound):
            pass

    def read(self, piece: Piece, row: Row) -> StoredSample:
        if self._is_parquet:
            return self._row_group(piece)[row.offset]
        copy = self._copy_of(piece.extent.sha256)
        if self.needs_copy(piece) and (content := _read(copy, row.offset, row.size)) is not None:
            if sample := tars.sample_in(content, piece, row):
                return sample
            copy.unlink(missing_ok=True)
        if sample := tars.sample_in(self._from_shard(piece, row), piece, row):
            return sample
        raise piece.changed()

    def _path_in_cache(self, sha256: bytes) -> Path:
        return self.cache.folder / f"{sha256.hex()}.piece"

    def _from_shard(self, piece: Piece, row: Row) -> bytes:
        if packed_suffix(piece.shard.url):
            with scratch_folder() as scratch:
                tars.copy_piece(piece, scratch / "piece")
                return _read(scratch / "piece", row.offset, row.size) or b""
        start = piece.extent.start + row.offset
        local = _read(piece.shard.url, start, row.size) if piece.shard.is_local else None
        return local or piece.shard.read_range(start, start + row.size)

    def _open_row_group(self, piece: Piece) -> parquet.RowGroup:
        try:
            return parquet.RowGroup.mapped(self._copy_of(piece.extent.sha256), piece.extent, self._image_column)
        except FileNotFoundError:  # The cache is too small to have kept it.
            with scratch_folder() as scratch:
                parquet.copy_piece(piece, scratch / "piece")
                return parquet.RowGroup.mapped(scratch / "piece", piece.extent, self._image_column)


def _read(path: Path | str, start: int, size: int) -> bytes | None:
    """None if the file cannot be read, as when it has been evicted."""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), size, start)
    except OSError:
        return None
