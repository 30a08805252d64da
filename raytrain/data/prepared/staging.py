"""Collects shards while data is being prepared, and commits them as a data set once all of it is read and checked."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raytrain.data.arrays import Columns, row_count
from raytrain.data.notes import Note, throttled
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.manifest import MANIFEST, PIECES, DataManifest, Shard, SplitManifest, StreamManifest
from raytrain.data.prepared.schema import SCHEMA_FILE, Schema
from raytrain.data.prepared.shards import Digest, ShardWriter, WrittenShard, total_rows
from raytrain.storage.location import Location

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
"""Like `map`. It may run the function in other processes, and on other nodes."""

_SECONDS_BETWEEN_NOTES = 5


@dataclass
class Staging:
    """Each kind of data is prepared through a Staging, which has the folders to work in and a parallel map."""

    scratch: Path
    work: Location
    """For shards and finished parts. For a large input it is in `data.dir`, where it outlasts an interruption."""
    store: Location
    """Where the result goes, under its fingerprint."""
    shard_mb: float
    note: Note
    parallel: Map = map
    streams: dict[str, StreamManifest] = field(default_factory=dict)
    """The splits that have no rows to add."""
    _writers: dict[str, ShardWriter] = field(default_factory=dict)

    @property
    def is_persistent(self) -> bool:
        """Whether `work` outlasts this process, and other processes can reach it."""
        return not self.work.url.startswith(str(self.scratch))

    def map(self, function: Callable[[Any], Any], parts: Iterable[Any], activity: str) -> Iterator[Any]:
        """The parallel map, with notes on its progress."""
        total = f" of {len(parts):,}" if isinstance(parts, Sized) else ""
        note = throttled(self.note, _SECONDS_BETWEEN_NOTES)
        for done, result in enumerate(self.parallel(function, parts), 1):
            note(f"{activity}: {done:,}{total} parts done.")
            yield result

    def add(self, split: str, examples: Columns) -> None:
        if row_count(examples):
            self._writers.setdefault(split, ShardWriter(self.work, self.shard_mb)).add(examples)

    def finish(
        self, schema: Schema, more_counts: Mapping[str, Mapping[str, int]] = {}, summary: dict[str, Any] | None = None
    ) -> Dataset:
        """Commits the examples that were added. The other arguments add to what `prepare` reports."""
        shards = {split: writer.close() for split, writer in self._writers.items()}
        counts = {split: {"examples": total_rows(shards[split]), **more_counts.get(split, {})} for split in shards}
        for split, stream in self.streams.items():
            shards[split] = []
            counts[split] = {"examples": stream.length} if stream.length else {}
        return self.commit(schema, shards, counts, summary or schema.summary())

    def commit(
        self,
        schema: Schema,
        shards: dict[str, list[WrittenShard]],
        counts: dict[str, dict[str, int]],
        summary: dict[str, Any],
        corpora: list[int] | None = None,
    ) -> Dataset:
        """Makes a data set of shards in `work`. `corpora` are the lengths of the training texts, if they are mixed."""
        files = {}
        splits = {}
        for split, written in shards.items():
            splits[split] = SplitManifest(
                counts=counts[split],
                shards=[],
                corpora=corpora if split == "train" else None,
                stream=self.streams.get(split),
            )
            for index, shard in enumerate(written):
                # The digest keeps two jobs with different shard sizes from overwriting each other's files.
                name = f"{split}-{index:05d}-{shard.sha256[:8]}.arrow"
                files[name] = self.work / shard.file
                splits[split].shards.append(Shard(file=name, count=shard.count, size=shard.size, sha256=shard.sha256))
        content = schema.to_bytes()
        manifest = DataManifest(
            fingerprint=_fingerprint(schema, shards, corpora, self.streams),
            schema_sha256=hashlib.sha256(content).hexdigest(),
            summary=summary,
            pieces=splits.pop(PIECES, None),
            splits=splits,
        )
        return write_dataset(self.store / manifest.fingerprint, files, content, manifest)


def write_dataset(target: Location, shards: dict[str, Location], schema: bytes, manifest: DataManifest) -> Dataset:
    """Copies the shards to `target`, and writes the manifest last.

    If another job has been quicker, its shards hold the same rows, and its manifest stays.
    """
    if Dataset.find(target) is None:
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda name: (target / name).copy_from(shards[name], may_link=True), shards))
        (target / SCHEMA_FILE).write(schema)
        (target / MANIFEST).create(manifest.to_bytes())
    return Dataset.open(target)


def _fingerprint(
    schema: Schema, shards: dict[str, list[WrittenShard]], corpora: list[int] | None, streams: dict[str, StreamManifest]
) -> str:
    digests = {
        split: streams[split].model_dump() if split in streams else _column_digests(written)
        for split, written in shards.items()
    }
    identity = [hashlib.sha256(schema.identity()).hexdigest(), digests, corpora]
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:20]


def _column_digests(shards: list[WrittenShard]) -> dict[str, Digest]:
    return {name: Digest.joined(shard.digests[name] for shard in shards) for name in shards[0].digests}
