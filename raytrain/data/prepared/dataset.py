"""Prepared data, opened for reading."""

import functools
import hashlib
from pathlib import Path
from typing import Any

from raytrain.data.prepared.cache import ShardCache
from raytrain.data.prepared.manifest import MANIFEST, DataManifest, Shard
from raytrain.data.prepared.schema import SCHEMA_FILE, Schema, parse_schema
from raytrain.data.prepared.shards import Columns, file_sha256, map_shard
from raytrain.data.prepared.split import Split
from raytrain.errors import InputError
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedError

_OPEN_SHARDS = 256


class Dataset:
    def __init__(self, location: Location, manifest: DataManifest, cache_gb: float) -> None:
        self.location, self.manifest = location, manifest
        self._cache = ShardCache(cache_gb * 2**30)
        self.splits = {
            name: Split(self.map, split.shards, self._most_open(split.shards), split.corpora)
            for name, split in manifest.splits.items()
        }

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
        return parse_schema(self.schema_bytes())

    def schema_bytes(self) -> bytes:
        content = (self.location / SCHEMA_FILE).read()
        if content is None or hashlib.sha256(content).hexdigest() != self.manifest.schema_sha256:
            raise _damaged(self.location, SCHEMA_FILE)
        return content

    def summary(self) -> dict[str, Any]:
        splits = {name: split.counts for name, split in self.manifest.splits.items()}
        return {"fingerprint": self.fingerprint, "dir": str(self.location), **self.manifest.summary, "splits": splits}

    def map(self, shard: Shard) -> Columns:
        source = self.location / shard.file
        if not source.is_local:
            with self._cache.holding(shard, source) as copy:
                if copy:
                    return map_shard(copy)
        elif (path := Path(source.url)).is_file() and file_sha256(path) == shard.sha256:
            return map_shard(path)
        raise _damaged(self.location, shard.file)

    def _most_open(self, shards: list[Shard]) -> int:
        """An evicted shard keeps its room on the disk while it is mapped."""
        if self.location.is_local:
            return _OPEN_SHARDS
        return int(min(_OPEN_SHARDS, max(1, self._cache.limit // max(shard.size for shard in shards))))


def _damaged(location: Location, file: str) -> DamagedError:
    return DamagedError(f"{location / file} is missing or damaged. Delete {location}, and it will be prepared again.")
