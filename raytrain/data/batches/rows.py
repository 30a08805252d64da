"""Batches of independent rows. Every row trains once an epoch, so the last batch may be short."""

from collections.abc import Iterator

import numpy as np

from raytrain.data.batches.base import Batches, Lanes, LaneSizes, Position
from raytrain.data.batches.shuffle import Shuffle
from raytrain.data.prepared.shards import Columns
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
