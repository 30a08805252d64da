"""What the engine needs of any data: a batch as a function of its position, and fixed slices to evaluate on."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raytrain.data.arrays import Array, Columns

UNKNOWN_EPOCH = 1 << 40
"""Stands for the batches in an epoch of a stream whose length is not known."""


class Position(NamedTuple):
    """A position names one batch of a run."""

    epoch: int
    batch: int
    """Batches done in that epoch."""


class Batches(ABC):
    """Gives the training batch at any position. It keeps no state, so a run can resume anywhere, on any workers."""

    per_epoch: int
    batch_size: int

    @abstractmethod
    def read(self, position: Position, start: int, stop: int) -> Columns:
        """Rows `start` to `stop` of the global batch at `position`."""

    def size(self, position: Position) -> int:
        """The number of rows in that batch."""
        return self.batch_size

    def rate_factor(self, position: Position) -> float:
        """What the learning rate is multiplied by for that batch."""
        return 1.0

    def after(self, position: Position, batches: int) -> Position:
        epochs, batch = divmod(position.batch + batches, self.per_epoch)
        return Position(position.epoch + epochs, batch)


@dataclass(frozen=True)
class Lanes:
    """Evaluation cuts a split into lanes. One worker reads a lane's slices in order, carrying state between them."""

    count: int
    read: Callable[[int], Iterator[Columns]]


@dataclass(frozen=True)
class LaneSizes:
    """These sizes decide how a split is cut into lanes, whatever the number of workers."""

    batch_size: int
    slice_size: int
    max_batches: int | None = None

    def limit(self, rows: int) -> int:
        """How many of `rows` are evaluated."""
        return min(rows, self.max_batches * self.batch_size) if self.max_batches else rows

    def lane_count(self, rows: int) -> int:
        return math.ceil(rows / self.slice_size)

    def lane_rows(self, lane: int, rows: int) -> Array:
        """The indices, among `rows`, that belong to one lane."""
        return np.arange(lane * self.slice_size, min((lane + 1) * self.slice_size, rows))
