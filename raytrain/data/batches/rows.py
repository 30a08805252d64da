"""Batches of independent rows. Every row trains once an epoch, so the last batch may be short."""

from collections.abc import Iterator

import numpy as np

from raytrain.config.data import RowSettings
from raytrain.config.section import SettingError, suggestion
from raytrain.data.batches.base import Batches, Lanes, LaneSizes, Position
from raytrain.data.batches.shuffle import Shuffle, uniform
from raytrain.data.prepared.schema import Schema
from raytrain.data.prepared.shards import Array, Columns
from raytrain.data.prepared.split import Split

_BLOCK_ROWS = 4096


class ShuffledRows(Batches):
    def __init__(self, split: Split, batch_size: int, seed: int) -> None:
        self._split, self.batch_size = split, batch_size
        self.per_epoch = -(-len(split) // batch_size)
        self._shuffle = Shuffle(len(split), _BLOCK_ROWS, seed)

    def size(self, position: Position) -> int:
        return min(self.batch_size, len(self._split) - position.batch * self.batch_size)

    def read(self, position: Position, start: int, stop: int) -> Columns:
        first = position.batch * self.batch_size
        return self._split.take(self._shuffle.rows(position.epoch, first + start, first + stop))


def row_lanes(split: Split, sizes: LaneSizes) -> Lanes:
    """Under a limit the rows are spread evenly over the split, which may be sorted."""
    count = sizes.limit(len(split))

    def read(lane: int) -> Iterator[Columns]:
        places = np.arange(lane * sizes.slice_size, min((lane + 1) * sizes.slice_size, count))
        yield split.take(places * len(split) // count)

    return Lanes(-(-count // sizes.slice_size), read)


class WeightedRows(ShuffledRows):
    """An epoch has as many draws as there are rows."""

    def __init__(self, split: Split, batch_size: int, seed: int, weights: Array) -> None:
        super().__init__(split, batch_size, seed)
        self._seed, self._bounds = seed, np.cumsum(weights, dtype=np.float64)

    def read(self, position: Position, start: int, stop: int) -> Columns:
        first = position.batch * self.batch_size
        draws = uniform(first + start, first + stop, self._seed, "draws", position.epoch)
        return self._split.take(np.searchsorted(self._bounds, draws * self._bounds[-1], side="right"))


def row_weights(settings: RowSettings, schema: Schema, split: Split) -> Array:
    if settings.sampling == "weighted":
        if (column := schema.weights()) is None:
            advice = "Set data.weight_column for a table, or give your Dataset the attribute `weights`."
            raise SettingError("data.sampling", f"is weighted, and the rows have no weights. {advice}")
        weights = split.column(column).astype(np.float64)
    else:
        if (labelled := schema.labels()) is None:
            raise SettingError("data.sampling", "goes by class, and the rows have none. Set data.label_column.")
        labels, classes = split.column(labelled[0]), labelled[1]
        given = settings.sampling if isinstance(settings.sampling, dict) else {}
        for name in given.keys() - classes:
            raise SettingError(f"data.sampling.{name}", f"is not a class. {suggestion(name, classes)}")
        balanced = 1 / np.maximum(1, np.bincount(labels))
        weights = (
            balanced if settings.sampling == "balanced" else np.array([given.get(name, 1.0) for name in classes])
        )[labels]
    if weights.ndim != 1 or not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
        raise SettingError(
            "data.sampling", "needs one finite weight of 0 or more for each row, and not all 0. Correct the weights."
        )
    return weights
