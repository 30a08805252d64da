"""Several corpora, mixed by weight. A batch is still a function of its position."""

from collections.abc import Sequence

import numpy as np

from raytrain.config.section import SettingError
from raytrain.data.batches.base import Batches, Position
from raytrain.data.batches.shuffle import derive_seed
from raytrain.data.batches.tokens import ParallelStreams, Text, WindowOrder, require_a_batch, windows
from raytrain.data.prepared.shards import Array, Columns

_CYCLE_ROWS = 100_000


class MixedWindows(Batches):
    """The corpora take turns in a fixed cycle, and each goes through its own shuffled passes at its own pace."""

    def __init__(
        self, texts: Sequence[Text], weights: Sequence[float], batch_size: int, window: int, seed: int
    ) -> None:
        self._texts, self.batch_size, self._window = texts, batch_size, window
        self._orders = [
            WindowOrder(len(text), window, derive_seed(seed, "corpus", index)) for index, text in enumerate(texts)
        ]
        for index, order in enumerate(self._orders):
            if not order.count:
                raise SettingError("data.train", f"has less than one window of text in entry {index + 1}. Remove it.")
        self.per_epoch = sum(order.count for order in self._orders) // batch_size
        require_a_batch(self, max(texts, key=len), batch_size * window + 1)
        self._quotas = _apportioned(weights, _CYCLE_ROWS)
        turns = np.concatenate([np.arange(quota) for quota in self._quotas])
        owners = np.repeat(np.arange(len(texts)), self._quotas)
        evenly = np.argsort((turns + 0.5) / self._quotas[owners], kind="stable")
        self._owners, self._turns = owners[evenly], turns[evenly]

    def read(self, position: Position, start: int, stop: int) -> Columns:
        first = (position.epoch * self.per_epoch + position.batch) * self.batch_size
        cycles, places = np.divmod(np.arange(first + start, first + stop), _CYCLE_ROWS)
        owners = self._owners[places]
        taken = cycles * self._quotas[owners] + self._turns[places]
        parts = []
        for index in np.unique(owners):
            order = self._orders[index]
            passes, within = np.divmod(taken[owners == index], order.count)
            stretches = ((int(each), within[passes == each]) for each in np.unique(passes))
            starts = np.concatenate([order.starts(each, int(own[0]), int(own[-1]) + 1) for each, own in stretches])
            parts.append(windows(self._texts[index], starts, self._window))
        return _in_row_order(parts, owners)


class MixedStreams(Batches):
    """Each row of the batch stays with one corpus, and goes round it. `streams` sets the windows and the epoch."""

    def __init__(self, streams: ParallelStreams, texts: Sequence[Text], weights: Sequence[float]) -> None:
        self._streams, self._texts = streams, texts
        self.batch_size, self.per_epoch = streams.batch_size, streams.per_epoch
        if self.batch_size < len(texts):
            raise SettingError("train.batch_size", f"must be at least {len(texts)}, to give each corpus a row.")
        quotas = _apportioned(weights, self.batch_size)
        self._owners = np.repeat(np.arange(len(texts)), quotas)
        self._starts = np.concatenate(
            [np.arange(quota) * (len(text) // quota) for quota, text in zip(quotas, texts, strict=True)]
        )

    def read(self, position: Position, start: int, stop: int) -> Columns:
        offset, window = self._streams.place(position)
        owners, starts = (
            self._owners[start:stop],
            self._starts[start:stop] + position.epoch * self._streams.length + offset,
        )
        return _in_row_order(
            [windows(self._texts[index], starts[owners == index], window) for index in np.unique(owners)], owners
        )

    def rate_factor(self, position: Position) -> float:
        return self._streams.rate_factor(position)


def _apportioned(weights: Sequence[float], total: int) -> Array:
    """Whole shares by largest remainder, and at least 1 each."""
    exact = np.array(weights) / sum(weights) * total
    shares: Array = np.maximum(1, exact.astype(np.int64))
    while gap := total - int(shares.sum()):
        shortfall = exact - shares
        shares[shortfall.argmax() if gap > 0 else np.where(shares > 1, shortfall, np.inf).argmin()] += np.sign(gap)
    return shares


def _in_row_order(parts: list[Columns], owners: Array) -> Columns:
    order = np.argsort(np.argsort(owners, kind="stable"))
    return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}
