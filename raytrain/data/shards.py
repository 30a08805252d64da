"""Arrow IPC shards. Each is one record batch, so that a column maps to an array without a copy."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raytrain.data.manifest import Shard

Array = NDArray[Any]
Columns = dict[str, Array]


class ShardWriter:
    """Cuts a stream of rows into shards, and hashes the rows in a way that the cuts do not affect."""

    def __init__(self, folder: Path, split: str, shard_bytes: float) -> None:
        self.shards: list[Shard] = []
        self._folder, self._split, self._shard_bytes = folder, split, shard_bytes
        self._pending: list[Columns] = []
        self._pending_rows = 0
        self._digests: dict[str, Any] = {}

    def add(self, rows: Columns) -> None:
        if not (count := len(next(iter(rows.values())))):
            return
        for name, column in rows.items():
            self._digests.setdefault(name, hashlib.sha256()).update(np.ascontiguousarray(column))
        capacity = max(1, int(self._shard_bytes * count / sum(column.nbytes for column in rows.values())))
        start = 0
        while start < count:
            stop = min(count, start + capacity - self._pending_rows)
            self._pending.append({name: column[start:stop] for name, column in rows.items()})
            self._pending_rows += stop - start
            start = stop
            if self._pending_rows >= capacity:
                self._write()

    def close(self) -> dict[str, str]:
        """Writes the last shard, and returns each column's digest."""
        if self._pending:
            self._write()
        return {name: digest.hexdigest() for name, digest in self._digests.items()}

    def _write(self) -> None:
        columns = {name: np.concatenate([rows[name] for rows in self._pending]) for name in self._pending[0]}
        batch = pa.record_batch({name: _to_arrow(column) for name, column in columns.items()})
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, batch.schema) as writer:
            writer.write_batch(batch)
        content = sink.getvalue()
        digest = hashlib.sha256(content).hexdigest()
        # The digest in the name keeps two jobs with different shard sizes from overwriting each other's files.
        name = f"{self._split}-{len(self.shards):05d}-{digest[:8]}.arrow"
        (self._folder / name).write_bytes(content)
        self.shards.append(Shard(file=name, count=self._pending_rows, size=content.size, sha256=digest))
        self._pending, self._pending_rows = [], 0


def _to_arrow(column: Array) -> Any:
    return pa.array(column) if column.ndim == 1 else pa.FixedShapeTensorArray.from_numpy_ndarray(column)


def map_shard(path: Path) -> Columns:
    """Read-only arrays over the file's own pages."""
    batch = pa.ipc.open_file(pa.memory_map(str(path))).get_batch(0)
    return {
        name: column.to_numpy_ndarray() if isinstance(column, pa.FixedShapeTensorArray) else column.to_numpy()
        for name, column in zip(batch.schema.names, batch.columns, strict=True)
    }


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
