"""Writes the index of counted shards: a row for each sample that is used, and one for each piece."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from raytrain.config.in_place import InPlaceSettings
from raytrain.config.section import SettingError
from raytrain.data.arrays import Array, Columns, concatenate_rows, ragged, row_count, select_rows
from raytrain.data.batches.shuffle import permutation
from raytrain.data.holding_out import hold_out
from raytrain.data.in_place.counting import Count, Counting
from raytrain.data.in_place.pieces import piece_at
from raytrain.data.in_place.survey import CountedSplit, ShardSurvey
from raytrain.data.labels import class_counts, is_labelled, note_unlabelled
from raytrain.data.prepared.manifest import PIECES
from raytrain.data.prepared.staging import Staging

_READ_AT_ONCE = 16
# A validation fetches every piece that it has a sample of, so the held-out samples come from about this much.
_HELD_OUT_BYTES = 1 << 30


class IndexWriter:
    """Adds the rows to a Staging, a shard at a time. Shards and pieces are numbered across all splits."""

    def __init__(self, settings: InPlaceSettings, survey: ShardSurvey, staging: Staging) -> None:
        self._settings = settings
        self._survey = survey
        self._staging = staging
        self._shards = 0
        self._pieces = 0
        self.class_counts = np.zeros(max(1, len(survey.classes.names)), np.int64)
        self.rows: Counter[str] = Counter()
        self.first: Columns | None = None
        """The first row, with its Piece in the place of that one's number."""

    def write(self, holds_out: bool) -> None:
        for name, split in self._survey.splits.items():
            held = self._held_out_digests(split) if holds_out and name == "train" else np.zeros(0, np.uint64)
            used = sum(self._add(name, counting, count, held) for counting, count in _counts(split.shards))
            note_unlabelled(split.samples - used, "samples", name, self._staging.note)
            if not self.rows[name]:
                raise SettingError(name, "has no samples with a label. Name shards with some.")
            if len(held):
                self._staging.note(f"data.valid is unset, so {self.rows['valid']:,} of {used:,} samples are held out.")

    def _add(self, name: str, counting: Counting, count: Count, held: Array) -> int:
        """Returns how many of the shard's samples are used."""
        rows = self._labelled(counting, count)
        is_held = np.isin(rows.pop("digest"), held)
        piece_count = row_count(count.pieces)
        trained = np.bincount(rows["piece"][~is_held] if name == "train" else rows["piece"][:0], minlength=piece_count)
        self._staging.add(PIECES, {**count.pieces, "shard": np.full(piece_count, self._shards), "trained": trained})
        if self.first is None and row_count(rows):
            piece = piece_at(count.pieces, rows["piece"][0], counting.shard.location)
            self.first = {**select_rows(rows, slice(1)), "piece": ragged([piece])}
        if name == "train":
            self.class_counts += class_counts(rows["label"][~is_held], len(self.class_counts))
        rows["piece"] = rows["piece"] + self._pieces
        for split, chosen in ((name, ~is_held), ("valid", is_held)):
            self._staging.add(split, select_rows(rows, chosen))
            self.rows[split] += int(chosen.sum())
        self._shards += 1
        self._pieces += piece_count
        return len(is_held)

    def _labelled(self, counting: Counting, count: Count) -> Columns:
        """A shard's rows with their classes, less those that are marked as having none."""
        if not count.findings.samples:
            shape = (0, len(self.class_counts)) if self._survey.classes.multi_label else (0,)
            return {**count.rows, "label": np.zeros(shape, np.int32)}
        labels = self._survey.coded_labels(counting, count.findings)[count.rows["label"]]
        return select_rows({**count.rows, "label": labels}, is_labelled(labels))

    def _held_out_digests(self, split: CountedSplit) -> Array:
        """Chooses at random among the samples of some pieces, which are drawn from all shards."""
        wanted = self._settings.held_out(split.samples)
        if wanted <= 0:
            return np.zeros(0, np.uint64)
        total = sum(split.pieces)
        share = max(_HELD_OUT_BYTES / split.size, 2 * wanted / split.samples)
        chosen = permutation(total, "held out")[: math.ceil(share * total)]
        starts = np.cumsum([0, *split.pieces])
        shards = np.unique(np.searchsorted(starts, chosen, side="right") - 1).tolist()
        parts = []
        for shard, (counting, count) in zip(shards, _counts([split.shards[shard] for shard in shards]), strict=True):
            rows = self._labelled(counting, count)
            is_chosen = np.isin(rows["piece"] + starts[shard], chosen)
            parts.append({name: rows[name][is_chosen] for name in ("digest", "label")})
        rows = concatenate_rows(parts)
        rows = select_rows(rows, permutation(row_count(rows), "held out"))
        wanted = min(wanted, row_count(rows) - 1)
        held: Array = rows["digest"][hold_out(rows["digest"], rows["label"], wanted, lambda _: None)]
        if not len(held):
            self._staging.note(
                "data.valid is unset, and too few samples differ to hold any out. There is no validation."
            )
        return held


def _counts(shards: list[Counting]) -> Iterator[tuple[Counting, Count]]:
    """Reads the counts that were kept, a few at a time."""
    remaining = iter(shards)
    with ThreadPoolExecutor(_READ_AT_ONCE) as pool:
        while some := list(itertools.islice(remaining, _READ_AT_ONCE)):
            yield from zip(some, pool.map(Counting.result, some), strict=True)
