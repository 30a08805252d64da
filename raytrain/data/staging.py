"""Data being prepared, in a scratch folder. Nothing reaches `data.dir` until all of it has been read and checked."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

from raytrain.data.dataset import Dataset
from raytrain.data.manifest import MANIFEST, DataManifest, SplitManifest
from raytrain.data.schema import SCHEMA_FILE, Schema
from raytrain.data.shards import ShardWriter
from raytrain.storage.location import Location


class Staging:
    def __init__(self, scratch: Path, shard_mb: float, note: Callable[[str], None]) -> None:
        self.scratch, self.note = scratch, note
        self._folder = scratch / "prepared"
        self._folder.mkdir()
        self._shard_bytes = shard_mb * 2**20
        self._writers: dict[str, ShardWriter] = {}

    def writer(self, split: str) -> ShardWriter:
        if split not in self._writers:
            self._writers[split] = ShardWriter(self._folder, split, self._shard_bytes)
        return self._writers[split]

    def finish(self, schema: Schema, counts: dict[str, dict[str, int]]) -> Dataset:
        content = schema.to_bytes()
        schema_sha256 = hashlib.sha256(content).hexdigest()
        digests = {split: self.writer(split).close() for split in counts}
        manifest = DataManifest(
            fingerprint=hashlib.sha256(json.dumps([schema_sha256, digests], sort_keys=True).encode()).hexdigest()[:20],
            schema_sha256=schema_sha256,
            summary=schema.summary(),
            splits={split: SplitManifest(counts=counts[split], shards=self.writer(split).shards) for split in counts},
        )
        (self._folder / SCHEMA_FILE).write_bytes(content)
        (self._folder / MANIFEST).write_bytes(manifest.to_bytes())
        return Dataset.open(Location.of(self._folder))
