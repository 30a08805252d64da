"""Chooses the tokens to validate on: the end of each corpus, unless that would put equal documents on both sides."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from raytrain.config.data import TokenSettings
from raytrain.data.prepared.shards import Array, Columns, ShardWriter, WrittenShard, map_shard
from raytrain.data.prepared.staging import Staging
from raytrain.data.text.passages import End, regrouped
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.errors import StorageError

Shards = list[WrittenShard]

# Headings, refrains and lines of code recur in running text. Past this share of its end, the text itself is repeated.
_NATURAL_REPEATS = 0.5
_NOTABLE_REPEATS = 0.05
# A shorter line counts as the start of the next. In tokens of one character or byte, and in larger ones.
_LONG_LINE_CHARACTERS = 16
_LONG_LINE_WORDS = 4
_LEAST_SEARCHED = 1 << 20


@dataclass(frozen=True)
class Corpus:
    """One entry of a mix, or else a whole split."""

    shards: Shards
    index: Shards
    """Its passages."""
    has_running_text: bool

    def __len__(self) -> int:
        return sum(shard.count for shard in self.shards)


def hold_out(
    corpora: list[Corpus], settings: TokenSettings, tokenizer: Tokenizer, staging: Staging
) -> tuple[list[Shards], Shards]:
    """What is left of each corpus, and what is held out."""
    lengths = list(map(len, corpora))
    total = sum(lengths)
    quotas = np.array([settings.held_out(total) * length // total for length in lengths])
    stops = np.cumsum(lengths)
    spans = _around_copies(corpora, quotas, settings, tokenizer, staging) if quotas.any() else None
    if spans is None:
        spans = np.stack([stops - quotas, stops], 1)
        if quotas.any():
            staging.note(
                f"data.valid is unset, so the last {quotas.sum():,} of {total:,} tokens are held out to validate."
            )
    elif count := int(np.diff(spans).sum()):
        staging.note(
            f"data.valid is unset, so {count:,} of {total:,} tokens are held out to validate. "
            "Some of the text is repeated, and all its copies are on one side."
        )
    else:
        staging.note("data.valid is unset, and too few documents differ to hold any out. There is no validation.")
    sides = [
        _divided(corpus.shards, spans - start, tokenizer, staging)
        for corpus, start in zip(corpora, stops - lengths, strict=True)
    ]
    return [kept for kept, _ in sides], [shard for _, held in sides for shard in held]


def _around_copies(
    corpora: list[Corpus], quotas: Array, settings: TokenSettings, tokenizer: Tokenizer, staging: Staging
) -> Array | None:
    """The start and stop of each passage to hold out, or None if the end of each corpus will do."""
    repeated = 0.0
    if any(corpus.has_running_text for corpus in corpora):
        long_line = _LONG_LINE_CHARACTERS if tokenizer.name in ("char", "byte") else _LONG_LINE_WORDS
        lines = _Copies(corpora, quotas, long_line, staging)
        if (repeated := lines.leaked() / quotas.sum()) > _NATURAL_REPEATS:
            spans = lines.chosen()
            # A text that is a few lines over and over is a pattern, which only runs on. It has no rows to part.
            if 2 * np.diff(spans).sum() > quotas.sum():
                return spans
    documents = _Copies(corpora, quotas, np.inf, staging)
    if not documents.leaked():
        if repeated > _NOTABLE_REPEATS:
            staging.note(
                f"{repeated:.0%} of the text's end is in lines that also come earlier. "
                "If its lines are separate examples, data.document=line keeps equal ones on one side."
            )
        return None
    return spans if len(spans := documents.chosen()) else documents.smallest(settings.valid_limit)


class _Copies:
    """The passages near the end of each corpus, and every copy of them. Places count through all the corpora."""

    def __init__(self, corpora: list[Corpus], quotas: Array, long_line: float, staging: Staging) -> None:
        self._quotas = quotas
        self._ends = np.cumsum(list(map(len, corpora)))
        searched = self._ends - np.maximum(4 * quotas, _LEAST_SEARCHED)
        near_ends = (
            block["hash"][block["stop"] > searched[np.searchsorted(self._ends, block["stop"])]]
            for block in _passages(corpora, long_line, staging)
        )
        hashes = np.unique(np.concatenate(list(near_ends)))
        found = []
        for block in _passages(corpora, long_line, staging):
            block["group"] = np.searchsorted(hashes, block["hash"]) % len(hashes)
            is_copy = (hashes[block["group"]] == block["hash"]) & (block["length"] > 0)
            found.append({name: column[is_copy] for name, column in block.items()})
        self._groups = np.concatenate([block["group"] for block in found])
        self._lengths = np.concatenate([block["length"] for block in found])
        self._stops = np.concatenate([block["stop"] for block in found])
        self._are_files = np.concatenate([block["end"] == End.FILE for block in found])
        self._owners = np.searchsorted(self._ends, self._stops)
        self._copies = np.bincount(self._groups)[self._groups]

    def leaked(self) -> int:
        """How many tokens at the ends are in passages that would also be trained on."""
        held = np.clip(self._stops - (self._ends - self._quotas)[self._owners], 0, self._lengths)
        is_trained = held < self._lengths
        has_trained_copy = np.bincount(self._groups, is_trained)[self._groups] > is_trained
        return int(held[has_trained_copy].sum())

    def chosen(self) -> Array:
        """The last passages that fit, with their copies. Running text is cut, at the same place in each copy."""
        taken = np.zeros(self._groups.max() + 1, np.int64)
        for owner, quota in enumerate(self._quotas):
            room = quota
            for index in np.flatnonzero(self._owners == owner)[::-1]:
                if not room:
                    break
                if taken[group := self._groups[index]]:
                    continue
                length = self._lengths[index]
                copies = self._copies[index]
                if self._are_files[index]:
                    taken[group] = min(length, room // copies)
                # One passage that is repeated very often would make up the whole figure.
                elif copies * length <= room and (copies - 1) * length <= quota / 2:
                    taken[group] = length
                room -= copies * taken[group]
        return self._spans(taken[self._groups])

    def smallest(self, limit: int) -> Array:
        """One passage with its copies: a few tokens too many serve better than no validation."""
        sizes = self._copies * self._lengths
        fits = sizes.min() <= min(limit, self._ends[-1] / 2)
        return self._spans(self._lengths * (self._groups == self._groups[sizes.argmin()]) * fits)

    def _spans(self, counts: Array) -> Array:
        spans: Array = np.stack([self._stops - counts, self._stops], 1)[counts > 0]
        return spans


def _passages(corpora: list[Corpus], long_line: float, staging: Staging) -> Iterator[Columns]:
    """Documents, and running text up to each long line or the end of its file."""
    blocks = (_read(shard, staging) for shard in itertools.chain(*(corpus.index for corpus in corpora)))
    lines = regrouped(blocks, lambda block: block["end"] > End.NOTHING)
    start = 0
    for block in regrouped(lines, lambda block: (block["end"] > End.LINE) | (block["length"] >= long_line)):
        yield {**block, "stop": start + np.cumsum(block["length"])}
        start += block["length"].sum()


def _divided(shards: Shards, spans: Array, tokenizer: Tokenizer, staging: Staging) -> tuple[Shards, Shards]:
    """The tokens outside the spans, and those within. Only a shard that has both is written again."""
    kept = Shards()
    held = Shards()
    start = 0
    for shard in shards:
        own = np.clip(spans - start, 0, shard.count)
        start += shard.count
        if (count := np.diff(own).sum()) in (0, shard.count):
            (held if count else kept).append(shard)
            continue
        is_held = np.zeros(shard.count, bool)
        for first, stop in own[own[:, 0] < own[:, 1]]:
            is_held[first:stop] = True
        columns = _read(shard, staging)
        for side, rows in ((kept, ~is_held), (held, is_held)):
            writer = ShardWriter(staging.work, staging.shard_bytes, tokenizer.end)
            writer.add({name: column[rows] for name, column in columns.items()})
            side += writer.close()
    return kept, held


def _read(shard: WrittenShard, staging: Staging) -> Columns:
    if (content := (file := staging.work / shard.file).read()) is None:
        raise StorageError(f"{file} has gone while the data was being prepared. Run the command again.")
    return map_shard(content)
