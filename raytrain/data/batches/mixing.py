"""Batches that mix several corpora by weight, and are still a function of their position."""

from collections.abc import Sequence

import numpy as np

from raytrain.config.section import SettingError
from raytrain.data.arrays import Array, Columns, concatenate_rows, select_rows
from raytrain.data.batches.base import Batches, Position
from raytrain.data.batches.shuffle import derive_seed
from raytrain.data.batches.tokens import ParallelStreams, TokenSequence, WindowOrder, require_a_batch, windows

_CYCLE_ROWS = 100_000


class MixedWindows(Batches):
    """The corpora take turns in a fixed cycle, and each goes through its own shuffled passes at its own pace."""

    def __init__(
        self, texts: Sequence[TokenSequence], weights: Sequence[float], batch_size: int, window: int, seed: int
    ) -> None:
        self._texts = texts
        self.batch_size = batch_size
        self._window = window
        self._orders = [
            WindowOrder(len(text), window, derive_seed(seed, "corpus", index)) for index, text in enumerate(texts)
        ]
        for index, order in enumerate(self._orders):
            if not order.count:
                raise SettingError("data.train", f"has less than one window of text in entry {index + 1}. Remove it.")
        self.per_epoch = sum(order.count for order in self._orders) // batch_size
        require_a_batch(self, max(texts, key=len), batch_size * window + 1)
        self._quotas = _apportioned(weights, _CYCLE_ROWS)
        # For each row of the cycle: its corpus, and how many rows that corpus has had before it.
        corpora = np.repeat(np.arange(len(texts)), self._quotas)
        turns = np.concatenate([np.arange(quota) for quota in self._quotas])
        evenly = np.argsort((turns + 0.5) / self._quotas[corpora], kind="stable")
        self._corpora = corpora[evenly]
        self._turns = turns[evenly]

    def read(self, position: Position, start: int, stop: int) -> Columns:
        first = (position.epoch * self.per_epoch + position.batch) * self.batch_size
        cycles, rows = np.divmod(np.arange(first + start, first + stop), _CYCLE_ROWS)
        corpora = self._corpora[rows]
        turns = cycles * self._quotas[corpora] + self._turns[rows]
        return _in_row_order([self._windows(index, turns[corpora == index]) for index in np.unique(corpora)], corpora)

    def _windows(self, corpus: int, turns: Array) -> Columns:
        """One corpus's windows for consecutive turns, which may run into its next pass."""
        order = self._orders[corpus]
        passes, indices = np.divmod(turns, order.count)
        starts = []
        for number in np.unique(passes).tolist():
            within = indices[passes == number].tolist()
            starts.append(order.starts(number, within[0], within[-1] + 1))
        return windows(self._texts[corpus], np.concatenate(starts), self._window)


class MixedStreams(Batches):
    """Each row of the batch stays with one corpus, and goes round it. `streams` sets the windows and the epoch."""

    def __init__(self, streams: ParallelStreams, texts: Sequence[TokenSequence], weights: Sequence[float]) -> None:
        self._streams = streams
        self._texts = texts
        self.batch_size = streams.batch_size
        self.per_epoch = streams.per_epoch
        if self.batch_size < len(texts):
            raise SettingError("train.batch_size", f"must be at least {len(texts)}, to give each corpus a row.")
        quotas = _apportioned(weights, self.batch_size)
        self._corpora = np.repeat(np.arange(len(texts)), quotas)
        self._starts = np.concatenate(
            [np.arange(quota) * (len(text) // quota) for quota, text in zip(quotas, texts, strict=True)]
        )

    def read(self, position: Position, start: int, stop: int) -> Columns:
        offset, window = self._streams.offset_and_window(position)
        corpora = self._corpora[start:stop]
        starts = self._starts[start:stop] + position.epoch * self._streams.length + offset
        parts = [windows(self._texts[index], starts[corpora == index], window) for index in np.unique(corpora)]
        return _in_row_order(parts, corpora)

    def rate_factor(self, position: Position) -> float:
        return self._streams.rate_factor(position)


def _apportioned(weights: Sequence[float], total: int) -> Array:
    """Divides `total` into whole shares by the largest remainder method, with at least 1 each."""
    exact = np.array(weights) / sum(weights) * total
    shares: Array = np.maximum(1, exact.astype(np.int64))
    while shares.sum() < total:
        shares[(exact - shares).argmax()] += 1
    while shares.sum() > total:
        shares[np.where(shares > 1, exact - shares, np.inf).argmin()] -= 1
    return shares


def _in_row_order(parts: list[Columns], corpora: Array) -> Columns:
    """Interleaves the corpora's parts, so that each row of the result comes from the corpus that `corpora` names."""
    return select_rows(concatenate_rows(parts), np.argsort(np.argsort(corpora, kind="stable")))
