"""The manifest of prepared data. It is written last, so data exists once it does."""

from typing import Any

from raytrain.storage.records import Record, SealedRecord

MANIFEST = "manifest.json"


class Shard(Record):
    file: str
    count: int
    size: int
    sha256: str


class SplitManifest(Record):
    counts: dict[str, int]
    """What `prepare` reports, such as documents and tokens."""
    shards: list[Shard]
    corpora: list[int] | None = None
    """The lengths of the texts that are to be mixed, which lie one after another."""


class DataManifest(SealedRecord):
    format: int = 1
    fingerprint: str
    schema_sha256: str
    summary: dict[str, Any]
    """What `prepare` reports: the vocabulary's size, or the classes and the pixels' mean and deviation."""
    splits: dict[str, SplitManifest]
