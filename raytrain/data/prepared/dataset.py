"""Opens prepared data by its manifest."""

import functools
import hashlib
from typing import Any

from raytrain.data.prepared.cache import ShardCache
from raytrain.data.prepared.manifest import MANIFEST, DataManifest, SplitManifest, damaged
from raytrain.data.prepared.schema import SCHEMA_FILE, Schema, parse_schema
from raytrain.data.prepared.split import MAX_OPEN_SHARDS, Split, open_shard
from raytrain.errors import InputError
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedError


class Dataset:
    """A prepared data set is a folder with a manifest, a schema, and the shards of each split."""

    def __init__(self, location: Location, manifest: DataManifest, cache_gb: float) -> None:
        self.location = location
        self.manifest = manifest
        self.fingerprint = manifest.fingerprint
        cache = ShardCache(cache_gb * 2**30)
        self.splits = {name: self._split(split, cache) for name, split in manifest.splits.items()}
        self.streams = {name: split.stream for name, split in manifest.splits.items() if split.stream}
        self.pieces = self._split(manifest.pieces, cache) if manifest.pieces else None
        self.sources: list[str] = []
        """The addresses of the files that are read in place. They may move, so the manifest does not have them."""

    @classmethod
    def find(cls, location: Location, cache_gb: float = 20) -> "Dataset | None":
        try:
            manifest = DataManifest.read(location / MANIFEST)
        except DamagedError:
            raise damaged(location, MANIFEST) from None
        return cls(location, manifest, cache_gb) if manifest else None

    @classmethod
    def open(cls, location: Location, cache_gb: float = 20) -> "Dataset":
        if (dataset := cls.find(location, cache_gb)) is None:
            raise InputError(f"There is no prepared data at {location}. Set data.dir to a folder that all nodes share.")
        return dataset

    @functools.cached_property
    def schema(self) -> Schema:
        return parse_schema(self.schema_bytes())

    def schema_bytes(self) -> bytes:
        content = (self.location / SCHEMA_FILE).read()
        if content is None or hashlib.sha256(content).hexdigest() != self.manifest.schema_sha256:
            raise damaged(self.location, SCHEMA_FILE)
        return content

    def summary(self) -> dict[str, Any]:
        """What `prepare` reports."""
        splits = {name: split.counts for name, split in self.manifest.splits.items()}
        return {"fingerprint": self.fingerprint, "dir": str(self.location), **self.manifest.summary, "splits": splits}

    def _split(self, split: SplitManifest, cache: ShardCache) -> Split:
        keep_open = MAX_OPEN_SHARDS
        if not self.location.is_local:  # An evicted shard still takes disk space while it is mapped.
            largest = max((shard.size for shard in split.shards), default=1)
            keep_open = int(min(keep_open, max(1, cache.limit // largest)))
        return Split(functools.partial(open_shard, self.location, cache), split.shards, keep_open, split.corpora)
