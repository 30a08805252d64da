"""Batches of independent rows, such as images: shuffled, or drawn by weight."""

import math
from collections.abc import Iterator

import numpy as np

from raytrain.config.data import RowSettings
from raytrain.config.section import SettingError, suggestion
from raytrain.data.arrays import Array, Columns
from raytrain.data.batches.base import Batches, Lanes, LaneSizes, Position
from raytrain.data.batches.shuffle import Shuffle, uniform
from raytrain.data.prepared.schema import Schema
from raytrain.data.prepared.split import Split

_BLOCK_ROWS = 4096


class ShuffledRows(Batches):
    """Every row trains once an epoch, in a new order each time, so the last batch may be short."""

    def __init__(self, split: Split, batch_size: int, seed: int) -> None:
        self._split = split
        self.batch_size = batch_size
        self.per_epoch = math.ceil(len(split) / batch_size)
        self._shuffle = Shuffle(len(split), _BLOCK_ROWS, seed)

    def size(self, position: Position) -> int:
        return min(self.batch_size, len(self._split) - position.batch * self.batch_size)

    def read(self, position: Position, start: int, stop: int) -> Columns:
        first = position.batch * self.batch_size
        return self._split.take(self._shuffle.rows(position.epoch, first + start, first + stop))


class WeightedRows(ShuffledRows):
    """Rows are drawn with replacement, in proportion to their weights. An epoch has one draw for each row."""

    def __init__(self, split: Split, batch_size: int, seed: int, weights: Array) -> None:
        super().__init__(split, batch_size, seed)
        self._seed = seed
        self._bounds = np.cumsum(weights, dtype=np.float64)

    def read(self, position: Position, start: int, stop: int) -> Columns:
        first = position.batch * self.batch_size
        draws = uniform(first + start, first + stop, self._seed, "draws", position.epoch)
        return self._split.take(np.searchsorted(self._bounds, draws * self._bounds[-1], side="right"))


def row_lanes(split: Split, sizes: LaneSizes) -> Lanes:
    """A lane for each slice of rows. Under a limit they are spread evenly over the split, which may be sorted."""
    count = sizes.limit(len(split))

    def read(lane: int) -> Iterator[Columns]:
        yield split.take(sizes.lane_rows(lane, count) * len(split) // count)

    return Lanes(sizes.lane_count(count), read)


def row_weights(settings: RowSettings, schema: Schema, split: Split) -> Array:
    """Each row's weight under `data.sampling`."""
    if settings.sampling == "weighted":
        if (column := schema.weights()) is None:
            advice = "Set data.weight_column for a table, or give your Dataset the attribute `weights`."
            raise SettingError("data.sampling", f"is weighted, and the rows have no weights. {advice}")
        weights = split.column(column).astype(np.float64)
    else:
        weights = _weights_by_class(settings, schema, split)
    if weights.ndim != 1 or not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
        raise SettingError(
            "data.sampling", "needs one finite weight of 0 or more for each row, and not all 0. Correct the weights."
        )
    return weights


def _weights_by_class(settings: RowSettings, schema: Schema, split: Split) -> Array:
    if (labelled := schema.labels()) is None:
        raise SettingError("data.sampling", "goes by class, and the rows have none. Set data.label_column.")
    column, classes = labelled
    labels = split.column(column)
    if isinstance(settings.sampling, dict):
        for name in settings.sampling:
            if name not in classes:
                raise SettingError(f"data.sampling.{name}", f"is not a class. {suggestion(name, classes)}")
        weights = np.array([settings.sampling.get(name, 1.0) for name in classes])
        if labels.ndim == 2:
            products: Array = np.prod(np.broadcast_to(weights, labels.shape), 1, where=labels > 0)
            return products
    elif labels.ndim == 2:
        # Each class shares an equal weight among its rows, and the rows without any form one more class.
        has_class = np.column_stack([labels > 0, ~labels.any(1)])
        shares = 1 / np.maximum(1, has_class.sum(0))
        sums: Array = np.sum(np.broadcast_to(shares, has_class.shape), 1, where=has_class)
        return sums
    else:
        weights = 1 / np.maximum(1, np.bincount(labels))
    return weights.take(labels)
