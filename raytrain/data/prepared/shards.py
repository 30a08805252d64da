"""Arrow IPC shards. Each is one record batch, so that a column maps to an array without a copy."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raytrain.data.prepared.manifest import Shard
from raytrain.storage.location import Location

_PRIME = 0xD1B54A32D192ED038CB92BA72F3D8EEB
_STEP = 1 << 20


class Digest(NamedTuple):
    value: int = 0
    length: int = 0

    @classmethod
    def of(cls, content: memoryview) -> "Digest":
        steps = (content[start : start + _STEP] for start in range(0, len(content), _STEP))
        return cls.joined(cls(int.from_bytes(step) % _PRIME, len(step)) for step in steps)

    @classmethod
    def joined(cls, parts: Iterable["Digest"]) -> "Digest":
        value = length = 0
        for part in parts:
            value, length = (value * pow(256, part.length, _PRIME) + part.value) % _PRIME, length + part.length
        return cls(value, length)


Array = NDArray[Any]
Columns = dict[str, Array]


class WrittenShard(Shard):
    digests: dict[str, Digest]
    documents: int


class ShardWriter:
    """Cuts a stream of rows into shards. They are named by their content, so that two jobs can write them at once."""

    def __init__(self, folder: Location, shard_bytes: float, end_token: int | None = None) -> None:
        self._folder, self._shard_bytes, self._end_token = folder, shard_bytes, end_token
        self._shards: list[WrittenShard] = []
        self._pending: list[Columns] = []
        self._pending_rows = 0

    def add(self, rows: Columns) -> None:
        if not (count := len(next(iter(rows.values())))):
            return
        capacity = max(1, int(self._shard_bytes * count / sum(column.nbytes for column in rows.values())))
        start = 0
        while start < count:
            stop = min(count, start + capacity - self._pending_rows)
            self._pending.append({name: column[start:stop] for name, column in rows.items()})
            self._pending_rows += stop - start
            start = stop
            if self._pending_rows >= capacity:
                self._write()

    def close(self) -> list[WrittenShard]:
        if self._pending:
            self._write()
        return self._shards

    def _write(self) -> None:
        columns = {name: np.concatenate([rows[name] for rows in self._pending]) for name in self._pending[0]}
        columns = {name: np.ascontiguousarray(column) for name, column in columns.items()}
        self._pending = []
        batch = pa.record_batch({name: _to_arrow(column) for name, column in columns.items()})
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, batch.schema) as writer:
            writer.write_batch(batch)
        content = sink.getvalue().to_pybytes()
        digest = hashlib.sha256(content).hexdigest()
        (self._folder / (name := f"{digest[:32]}.arrow")).write(content)
        self._shards.append(
            WrittenShard(
                file=name,
                count=self._pending_rows,
                size=len(content),
                sha256=digest,
                digests={name: Digest.of(column.reshape(-1).view("u1").data) for name, column in columns.items()},
                documents=0 if self._end_token is None else int((columns["tokens"] == self._end_token).sum()),
            )
        )
        self._pending_rows = 0


def _to_arrow(column: Array) -> Any:
    return pa.array(column) if column.ndim == 1 else pa.FixedShapeTensorArray.from_numpy_ndarray(column)


def map_shard(source: Path | bytes) -> Columns:
    """Read-only arrays over the file's own pages."""
    batch = pa.ipc.open_file(pa.memory_map(str(source)) if isinstance(source, Path) else source).get_batch(0)
    return {
        name: column.to_numpy_ndarray() if isinstance(column, pa.FixedShapeTensorArray) else column.to_numpy(False)
        for name, column in zip(batch.schema.names, batch.columns, strict=True)
    }


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
