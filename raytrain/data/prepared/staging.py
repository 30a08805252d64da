"""Data being prepared. It becomes a data set only once all of it has been read and checked."""

import hashlib
import json
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.manifest import MANIFEST, DataManifest, Shard, SplitManifest
from raytrain.data.prepared.schema import SCHEMA_FILE, Schema
from raytrain.data.prepared.shards import Digest, ShardWriter, WrittenShard
from raytrain.storage.location import Location

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
"""Like `map`. It may run the function in other processes, and on other nodes."""

_SECONDS_BETWEEN_NOTES = 5


@dataclass
class Staging:
    scratch: Path
    work: Location
    """For shards and finished parts. With much to do it is in `data.dir`, where it outlasts an interruption."""
    store: Location
    """Where the result goes, under its fingerprint."""
    shard_bytes: float
    note: Callable[[str], None]
    parallel: Map = map
    shards: dict[str, list[WrittenShard]] = field(default_factory=dict)
    _writers: dict[str, ShardWriter] = field(default_factory=dict)

    @property
    def is_lasting(self) -> bool:
        return not self.work.url.startswith(str(self.scratch))

    def writer(self, split: str) -> ShardWriter:
        if split not in self._writers:
            self._writers[split] = ShardWriter(self.work, self.shard_bytes)
        return self._writers[split]

    def map(
        self, function: Callable[[Any], Any], parts: Iterable[Any], doing: str, count: int | None = None
    ) -> Iterator[Any]:
        due = time.monotonic() + _SECONDS_BETWEEN_NOTES
        for done, result in enumerate(self.parallel(function, parts), 1):
            if time.monotonic() > due:
                due = time.monotonic() + _SECONDS_BETWEEN_NOTES
                self.note(f"{doing}: {done:,}{f' of {count:,}' if count else ''} parts done.")
            yield result

    def finish(
        self,
        schema: Schema,
        counts: dict[str, dict[str, int]],
        remarks: dict[str, Any] | None = None,
        corpora: list[int] | None = None,
    ) -> Dataset:
        """`remarks` join the summary. `corpora` are the lengths of the training split's parts, if they are mixed."""
        written = {split: self.shards.get(split) or self.writer(split).close() for split in counts}
        content = schema.to_bytes()
        identity = [
            hashlib.sha256(schema.identity()).hexdigest(),
            {split: _digests(shards) for split, shards in written.items()},
            corpora,
        ]
        splits = {
            split: SplitManifest(
                counts=counts[split], shards=_numbered(split, shards), corpora=corpora if split == "train" else None
            )
            for split, shards in written.items()
        }
        manifest = DataManifest(
            fingerprint=hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:20],
            schema_sha256=hashlib.sha256(content).hexdigest(),
            summary={**schema.summary(), **(remarks or {})},
            splits=splits,
        )
        pairs = (zip(written[split], splits[split].shards, strict=True) for split in splits)
        files = {new.file: self.work / old.file for some in pairs for old, new in some}
        return commit(self.store / manifest.fingerprint, files, content, manifest)


def commit(target: Location, shards: dict[str, Location], schema: bytes, manifest: DataManifest) -> Dataset:
    """The manifest goes last. If another job has been quicker, its shards hold the same rows, and it stands."""
    if Dataset.find(target) is None:
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda name: (target / name).broadcast_tensors(shards[name], may_link=True), shards))
        (target / SCHEMA_FILE).write(schema)
        (target / MANIFEST).create(manifest.to_bytes())
    return Dataset.open(target)


def _digests(shards: list[WrittenShard]) -> dict[str, Digest]:
    return {name: Digest.joined(shard.digests[name] for shard in shards) for name in shards[0].digests}


def _numbered(split: str, shards: list[WrittenShard]) -> list[Shard]:
    # The digest in the name keeps two jobs with different shard sizes from overwriting each other's files.
    return [
        Shard(file=f"{split}-{index:05d}-{each.sha256[:8]}.arrow", count=each.count, size=each.size, sha256=each.sha256)
        for index, each in enumerate(shards)
    ]
