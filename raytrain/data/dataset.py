"""Prepared data, opened for reading."""

import contextlib
import functools
import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from raytrain.data.cache import ShardCache
from raytrain.data.manifest import MANIFEST, DataManifest, Shard
from raytrain.data.schema import SCHEMA_FILE, Schema, parse_schema
from raytrain.data.shards import Array, Columns, file_sha256, map_shard
from raytrain.errors import InputError
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedError

_OPEN_SHARDS = 128


class Dataset:
    def __init__(self, location: Location, manifest: DataManifest, cache_gb: float) -> None:
        self.location, self.manifest = location, manifest
        self._cache = ShardCache(cache_gb * 2**30)
        self.splits = {name: Split(self, split.shards) for name, split in manifest.splits.items()}

    @classmethod
    def find(cls, location: Location, cache_gb: float = 20) -> "Dataset | None":
        try:
            manifest = DataManifest.read(location / MANIFEST)
        except DamagedError:
            raise _damaged(location, MANIFEST) from None
        return cls(location, manifest, cache_gb) if manifest else None

    @classmethod
    def open(cls, location: Location, cache_gb: float = 20) -> "Dataset":
        if (dataset := cls.find(location, cache_gb)) is None:
            raise InputError(f"There is no prepared data at {location}. Set data.dir to a folder that all nodes share.")
        return dataset

    @property
    def fingerprint(self) -> str:
        return self.manifest.fingerprint

    @functools.cached_property
    def schema(self) -> Schema:
        content = (self.location / SCHEMA_FILE).read()
        if content is None or hashlib.sha256(content).hexdigest() != self.manifest.schema_sha256:
            raise _damaged(self.location, SCHEMA_FILE)
        return parse_schema(content)

    def summary(self) -> dict[str, Any]:
        splits = {name: split.counts for name, split in self.manifest.splits.items()}
        return {"fingerprint": self.fingerprint, "dir": str(self.location), **self.manifest.summary, "splits": splits}

    def map(self, shard: Shard) -> Columns:
        source = self.location / shard.file
        held = contextlib.nullcontext(Path(source.url)) if source.is_local else self._cache.holding(shard, source)
        with held as path:
            if not path.is_file() or file_sha256(path) != shard.sha256:
                raise _damaged(self.location, shard.file)
            return map_shard(path)


class Split:
    """A split's rows, as if its shards were one array."""

    def __init__(self, dataset: Dataset, shards: list[Shard]) -> None:
        self._starts = np.cumsum([0, *(shard.count for shard in shards)], dtype=np.int64)
        self._shard = functools.lru_cache(_OPEN_SHARDS)(lambda index: dataset.map(shards[index]))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def take(self, indices: Array) -> Columns:
        """The rows at `indices`, which may have any shape."""
        flat = indices.ravel()
        owners = np.searchsorted(self._starts, flat, side="right") - 1
        taken: Columns = {}
        for owner in np.flatnonzero(np.bincount(owners - (first := owners.min()))) + first:
            chosen = owners == owner
            for name, column in self._shard(int(owner)).items():
                if name not in taken:
                    taken[name] = np.empty((len(flat), *column.shape[1:]), column.dtype)
                taken[name][chosen] = column[flat[chosen] - self._starts[owner]]
        return {name: rows.reshape(*indices.shape, *rows.shape[1:]) for name, rows in taken.items()}


def _damaged(location: Location, file: str) -> DamagedError:
    return DamagedError(f"{location / file} is missing or damaged. Delete {location}, and it will be prepared again.")
