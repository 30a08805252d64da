"""Writes rows to shards. A shard is an Arrow IPC file of one record batch, so its columns map to arrays uncopied."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raytrain.data.arrays import Array, Columns, concatenate_rows, lengths_of, row_count, select_rows
from raytrain.data.prepared.manifest import Shard
from raytrain.storage.location import Location

_PRIME = 0xD1B54A32D192ED038CB92BA72F3D8EEB
_BYTES_AT_ONCE = 1 << 20


class Digest(NamedTuple):
    """A digest reads bytes as one number, modulo a prime, so that the digests of parts give that of the whole."""

    value: int
    length: int

    @classmethod
    def of(cls, content: memoryview) -> "Digest":
        parts = (content[start : start + _BYTES_AT_ONCE] for start in range(0, len(content), _BYTES_AT_ONCE))
        return cls.joined(cls(int.from_bytes(part) % _PRIME, len(part)) for part in parts)

    @classmethod
    def joined(cls, parts: Iterable["Digest"]) -> "Digest":
        value = 0
        length = 0
        for part in parts:
            value = (value * pow(256, part.length, _PRIME) + part.value) % _PRIME
            length += part.length
        return cls(value, length)


class WrittenShard(Shard):
    """A newly written shard also carries what the fingerprint and the summary need, so it is not read again."""

    digests: dict[str, Digest]
    documents: int


def total_rows(shards: Iterable[Shard]) -> int:
    return sum(shard.count for shard in shards)


class ShardWriter:
    """Cuts a stream of rows into shards. They are named by their content, so that two jobs can write them at once."""

    def __init__(self, folder: Location, shard_mb: float, end_token: int | None = None) -> None:
        self._folder = folder
        self._shard_bytes = shard_mb * 2**20
        self._end_token = end_token
        self._shards: list[WrittenShard] = []
        self._pending: list[Columns] = []
        self._pending_rows = 0

    def add(self, rows: Columns) -> None:
        count = row_count(rows)
        if not count:
            return
        capacity = max(1, int(self._shard_bytes * count / sum(column.nbytes for column in _flat(rows).values())))
        capacity = max(capacity, self._pending_rows + 1)  # Ragged rows may be longer than those before them.
        start = 0
        while start < count:
            stop = min(count, start + capacity - self._pending_rows)
            self._pending.append(select_rows(rows, slice(start, stop)))
            self._pending_rows += stop - start
            start = stop
            if self._pending_rows >= capacity:
                self._write()

    def close(self) -> list[WrittenShard]:
        if self._pending:
            self._write()
        return self._shards

    def _write(self) -> None:
        columns = {name: np.ascontiguousarray(column) for name, column in concatenate_rows(self._pending).items()}
        self._pending = []
        batch = pa.record_batch({name: _to_arrow(column) for name, column in columns.items()})
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, batch.schema) as writer:
            writer.write_batch(batch)
        content = sink.getvalue().to_pybytes()
        sha256 = hashlib.sha256(content).hexdigest()
        flat = _flat(columns)
        shard = WrittenShard(
            file=f"{sha256[:32]}.arrow",
            count=self._pending_rows,
            size=len(content),
            sha256=sha256,
            digests={name: Digest.of(column.reshape(-1).view("u1").data) for name, column in flat.items()},
            documents=0 if self._end_token is None else int((columns["tokens"] == self._end_token).sum()),
        )
        (self._folder / shard.file).write(content)
        self._shards.append(shard)
        self._pending_rows = 0


def _flat(columns: Columns) -> Columns:
    """Replaces each ragged column with its values and its lengths."""
    flat = dict(columns)
    for name, column in columns.items():
        if column.dtype == object:
            flat[name] = np.concatenate(column)
            flat[f"{name}/lengths"] = lengths_of(column)
    return flat


def _to_arrow(column: Array) -> Any:
    return pa.array(column) if column.ndim == 1 else pa.FixedShapeTensorArray.from_numpy_ndarray(column)
