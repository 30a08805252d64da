"""Chooses the tokens to validate on: the end of each corpus, unless that would put equal documents on both sides."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from raytrain.config.data import TokenSettings
from raytrain.data.arrays import Array, Columns, concatenate_rows, select_rows
from raytrain.data.files.sources import Source
from raytrain.data.prepared.shards import ShardWriter, WrittenShard, total_rows
from raytrain.data.prepared.split import map_shard
from raytrain.data.prepared.staging import Staging
from raytrain.data.text.passages import End, regrouped
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.errors import StorageError

Shards = list[WrittenShard]

# Headings, refrains and lines of code recur in running text. Past this share of its end, the text itself is repeated.
_NATURAL_REPEATS = 0.5
_NOTABLE_REPEATS = 0.05
# A line with fewer tokens counts as the start of the next. The first is for tokens of one character or byte.
_LONG_LINE_CHARACTERS = 16
_LONG_LINE_WORDS = 4
# Passages to hold out are chosen from at least so many tokens at the end of each corpus.
_MIN_SEARCHED_TOKENS = 1 << 20


@dataclass
class EncodedCorpus:
    """This holds the shards of one entry of a mix, or else of a whole split."""

    first_file: Source
    shards: Shards = field(default_factory=list)
    index: Shards = field(default_factory=list)
    """The shards of its passages."""
    has_text: bool = False
    has_running_text: bool = False


def hold_out(
    corpora: list[EncodedCorpus], settings: TokenSettings, tokenizer: Tokenizer, staging: Staging
) -> tuple[list[Shards], Shards]:
    """Returns what is left of each corpus, and what is held out of them all."""
    lengths = [total_rows(corpus.shards) for corpus in corpora]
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
    corpora: list[EncodedCorpus], quotas: Array, settings: TokenSettings, tokenizer: Tokenizer, staging: Staging
) -> Array | None:
    """The start and stop of each passage to hold out, or None if the end of each corpus will do."""
    repeated = 0.0
    if any(corpus.has_running_text for corpus in corpora):
        long_line = _LONG_LINE_CHARACTERS if tokenizer.name in ("char", "byte") else _LONG_LINE_WORDS
        lines = _Copies(corpora, quotas, long_line, staging)
        repeated = lines.leaked() / quotas.sum()
        if repeated > _NATURAL_REPEATS:
            spans = lines.chosen()
            # Too little fits where the text is a few lines over and over. Such a pattern has no examples to separate.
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
    spans = documents.chosen()
    return spans if len(spans) else documents.smallest(settings.valid_limit)


class _Copies:
    """Finds the passages near the end of each corpus, and every copy of them. Equal passages form a group.

    Tokens are numbered through all the corpora.
    """

    def __init__(self, corpora: list[EncodedCorpus], quotas: Array, long_line: float, staging: Staging) -> None:
        self._quotas = quotas
        self._ends = np.cumsum([total_rows(corpus.shards) for corpus in corpora])
        searched = self._ends - np.maximum(4 * quotas, _MIN_SEARCHED_TOKENS)
        near_ends = (
            block["hash"][block["stop"] > searched[np.searchsorted(self._ends, block["stop"])]]
            for block in _passages(corpora, long_line, staging)
        )
        hashes = np.unique(np.concatenate(list(near_ends)))
        found = []
        for block in _passages(corpora, long_line, staging):
            block["group"] = np.searchsorted(hashes, block["hash"]) % len(hashes)
            is_copy = (hashes[block["group"]] == block["hash"]) & (block["length"] > 0)
            found.append(select_rows(block, is_copy))
        passages = concatenate_rows(found)
        self._groups = passages["group"]
        self._lengths = passages["length"]
        self._stops = passages["stop"]
        self._are_files = passages["end"] == End.FILE
        self._corpora = np.searchsorted(self._ends, self._stops)
        self._copies = np.bincount(self._groups)[self._groups]

    def leaked(self) -> int:
        """How many tokens at the ends are in passages that would also be trained on."""
        held = np.clip(self._stops - (self._ends - self._quotas)[self._corpora], 0, self._lengths)
        is_trained = held < self._lengths
        has_trained_copy = np.bincount(self._groups, is_trained)[self._groups] > is_trained
        return int(held[has_trained_copy].sum())

    def chosen(self) -> Array:
        """The spans of the last passages that fit, with their copies. A file is cut, at the same place in each copy."""
        taken = np.zeros(self._groups.max() + 1, np.int64)
        for corpus, quota in enumerate(self._quotas):
            left = quota
            for index in np.flatnonzero(self._corpora == corpus)[::-1]:
                if not left:
                    break
                group = self._groups[index]
                if taken[group]:
                    continue
                length = self._lengths[index]
                copies = self._copies[index]
                if self._are_files[index]:
                    taken[group] = min(length, left // copies)
                # One passage that is repeated very often would make up the whole figure.
                elif copies * length <= left and (copies - 1) * length <= quota / 2:
                    taken[group] = length
                left -= copies * taken[group]
        return self._spans(taken[self._groups])

    def smallest(self, limit: int) -> Array:
        """The spans of one passage and its copies: a few tokens too many serve better than no validation."""
        sizes = self._copies * self._lengths
        if sizes.min() > min(limit, self._ends[-1] / 2):
            return np.zeros((0, 2), np.int64)
        return self._spans(np.where(self._groups == self._groups[sizes.argmin()], self._lengths, 0))

    def _spans(self, counts: Array) -> Array:
        """The start and stop of the last `counts` tokens of each passage: (passages, 2)."""
        spans: Array = np.stack([self._stops - counts, self._stops], 1)[counts > 0]
        return spans


def _passages(corpora: list[EncodedCorpus], long_line: float, staging: Staging) -> Iterator[Columns]:
    """Yields the documents, and running text up to each long line or the end of its file, with where each stops."""
    blocks = (_read(shard, staging) for corpus in corpora for shard in corpus.index)
    lines = regrouped(blocks, lambda block: block["end"] > End.NOTHING)
    start = 0
    for block in regrouped(lines, lambda block: (block["end"] > End.LINE) | (block["length"] >= long_line)):
        yield {**block, "stop": start + np.cumsum(block["length"])}
        start += block["length"].sum()


def _divided(shards: Shards, spans: Array, tokenizer: Tokenizer, staging: Staging) -> tuple[Shards, Shards]:
    """Returns the tokens outside the spans, and those within. Only a shard that has both is written again."""
    kept = Shards()
    held = Shards()
    start = 0
    for shard in shards:
        within = np.clip(spans - start, 0, shard.count)
        start += shard.count
        count = np.diff(within).sum()
        if count == 0:
            kept.append(shard)
            continue
        if count == shard.count:
            held.append(shard)
            continue
        is_held = np.zeros(shard.count, bool)
        for first, stop in within[within[:, 0] < within[:, 1]]:
            is_held[first:stop] = True
        columns = _read(shard, staging)
        for side, rows in ((kept, ~is_held), (held, is_held)):
            writer = ShardWriter(staging.work, staging.shard_mb, tokenizer.end)
            writer.add(select_rows(columns, rows))
            side += writer.close()
    return kept, held


def _read(shard: WrittenShard, staging: Staging) -> Columns:
    file = staging.work / shard.file
    if (content := file.read()) is None:
        raise StorageError(f"{file} has gone while the data was being prepared. Run the command again.")
    return map_shard(content)
