"""The manifest of prepared data. It is written last, so the data exists once it does."""

from typing import Any

from raytrain.storage.location import Location
from raytrain.storage.records import DamagedError, Record, SealedRecord

MANIFEST = "manifest.json"
PIECES = "pieces"
"""The table that is written beside the splits of data that is read in place."""


class Shard(Record):
    """A shard is one Arrow file of `count` rows and `size` bytes."""

    file: str
    count: int
    size: int
    sha256: str


class StreamManifest(Record):
    """This is what is known of a split that is an IterableDataset. It has no shards."""

    length: int | None = None
    is_stated: bool = False
    """Whether the length is the Dataset's own, and not counted."""


class SplitManifest(Record):
    """This lists one split's shards, in the order of their rows."""

    counts: dict[str, int]
    """What `prepare` reports, such as documents and tokens."""
    shards: list[Shard]
    corpora: list[int] | None = None
    """The lengths of the texts that are to be mixed, which lie one after another."""
    stream: StreamManifest | None = None


class DataManifest(SealedRecord):
    """This names every file of a prepared data set, with its checksum."""

    format: int = 1
    fingerprint: str
    """A digest of the rows and their schema, which does not depend on how they are cut into shards."""
    schema_sha256: str
    summary: dict[str, Any]
    """What `prepare` reports: the vocabulary's size, or the classes and the pixels' mean and deviation."""
    splits: dict[str, SplitManifest]
    pieces: SplitManifest | None = None

    def shards(self) -> list[Shard]:
        return [shard for table in (*self.splits.values(), self.pieces) if table for shard in table.shards]


def damaged(folder: Location, file: str) -> DamagedError:
    return DamagedError(f"{folder / file} is missing or damaged. Delete {folder}, and it will be prepared again.")
