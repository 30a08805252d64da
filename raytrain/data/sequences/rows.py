"""Reads the rows of a split's files, and passes their encodings to shards, with some held out."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from raytrain.config.formats import FORMATS
from raytrain.config.section import SettingError
from raytrain.config.sequences import SequenceSettings
from raytrain.data.arrays import Array, Columns, row_count, select_rows
from raytrain.data.files.records.formats import format_of
from raytrain.data.files.records.segment import Segment
from raytrain.data.files.sources import Source
from raytrain.data.holding_out import hold_out_at_random
from raytrain.data.notes import Note, throttled
from raytrain.data.prepared.shards import ShardWriter
from raytrain.data.prepared.split import map_shard
from raytrain.data.prepared.staging import Staging
from raytrain.data.text.documents import BadRecord
from raytrain.errors import InputError
from raytrain.storage.location import Location

_Item = TypeVar("_Item")

GROUP = "group"
"""A column of digests. Rows with the same one stay on one side of a hold-out."""
BAD_ROWS = "bad_rows"
CUT = "cut"
_BLOCK_ROWS = 1024
_SECONDS_BETWEEN_NOTES = 5


class SplitReport:
    """Counts what happens to one split's rows, and stops at a bad one unless `data.bad_records` says to skip it."""

    def __init__(self, split: str, settings: SequenceSettings, note: Note) -> None:
        self.split = split
        self.counts: Counter[str] = Counter()
        self._skips = settings.bad_records == "skip"
        self._note = note
        self._first_problem = ""

    def reject(self, segment: Segment, number: int, problem: str) -> None:
        if not self._skips:
            raise InputError(f"{segment.where(number)}: {problem}. Mend it, or set data.bad_records=skip.")
        self.counts[BAD_ROWS] += 1
        self._first_problem = self._first_problem or f"{segment.where(number)}: {problem}"

    def in_blocks(self, rows: Iterator[_Item]) -> Iterator[list[_Item]]:
        """Groups rows for the tokenizer's threads, and notes the progress."""
        note = throttled(self._note, _SECONDS_BETWEEN_NOTES)
        done = 0
        while block := list(itertools.islice(rows, _BLOCK_ROWS)):
            yield block
            done += len(block)
            note(f"Encoding data.{self.split}: {done:,} rows done.")
        if self._first_problem:
            self._note(f"Bad rows in data.{self.split}: {self.counts[BAD_ROWS]:,}. The first: {self._first_problem}.")

    def note_counts(self, notes: Mapping[str, str], length: int) -> None:
        """Says how many rows have each of these fates, if any has. A fate's text may hold `{length}`."""
        for name, text in notes.items():
            if count := self.counts[name]:
                self._note(f"Rows of data.{self.split} {text.format(length=length)}: {count:,}.")


def segment_of(file: Source, split: str, settings: SequenceSettings) -> Segment:
    segment = Segment(file, settings.format or format_of(file), settings.encoding)
    if segment.format not in FORMATS or not FORMATS[segment.format].has_text:
        suffixes = ", ".join(spec.suffixes[0] for spec in FORMATS.values() if spec.has_text)
        problem = f"includes {file}, and {settings.kind} data comes in {suffixes} files"
        raise SettingError(split, f"{problem}. Rename it, or set data.format.")
    return segment


def as_text(value: Any, name: str) -> str:
    """Takes a cell as text, and a missing one as empty. `name` is what a message calls it."""
    if isinstance(value, list | dict | bytes):
        raise BadRecord(f"{name} is a {type(value).__name__}, not text")
    text = "" if value is None or value != value else str(value)  # Only NaN differs from itself.
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(f"{name} has half of a surrogate pair at character {error.start + 1}") from None
    return text


def digest_of(texts: Iterable[str]) -> int:
    return int.from_bytes(hashlib.sha256("\0".join(texts).encode()).digest()[:7])


class Spool:
    """Keeps one split's encoded rows in scratch files until all have been read, since a hold-out looks at them all."""

    def __init__(self, split: str, staging: Staging) -> None:
        self._split = split
        self._staging = staging
        self._folder = Location.of(staging.scratch / split)
        self._writer = ShardWriter(self._folder, staging.shard_mb)
        self._groups: list[Array] = []

    def add(self, rows: Columns) -> None:
        self._groups.append(rows.pop(GROUP))
        self._writer.add(rows)

    def __len__(self) -> int:
        return sum(map(len, self._groups))

    def parts(
        self, settings: SequenceSettings, holds_out: bool, finish: Callable[[Columns], Columns] = dict
    ) -> Iterator[tuple[str, Columns]]:
        """Yields the rows again, each block with the split that it goes to."""
        held = np.zeros(len(self), bool)
        if holds_out and self._split == "train" and settings.held_out(len(self)):
            held = hold_out_at_random(np.concatenate(self._groups), settings, self._staging.note)
        for shard in self._writer.close():
            rows = map_shard(Path((self._folder / shard.file).url))
            is_held, held = np.split(held, [row_count(rows)])
            yield self._split, finish(select_rows(rows, ~is_held))
            yield "valid", finish(select_rows(rows, is_held))
