"""What the engine needs of any data: a batch as a function of its position, and fixed slices to evaluate on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from raytrain.data.prepared.shards import Columns


class Position(NamedTuple):
    epoch: int
    batch: int
    """Batches done in that epoch."""


class Batches(ABC):
    per_epoch: int
    batch_size: int

    @abstractmethod
    def read(self, position: Position, start: int, stop: int) -> Columns:
        """Rows `start` to `stop` of the global batch at `position`."""

    def size(self, position: Position) -> int:
        return self.batch_size

    def rate_factor(self, position: Position) -> float:
        return 1.0

    def after(self, position: Position, batches: int) -> Position:
        epochs, batch = divmod(position.batch + batches, self.per_epoch)
        return Position(position.epoch + epochs, batch)


@dataclass(frozen=True)
class Lanes:
    """A split cut up for evaluation. One worker reads a lane's slices in order, carrying state between them."""

    count: int
    read: Callable[[int], Iterator[Columns]]


@dataclass(frozen=True)
class LaneSizes:
    batch_size: int
    slice_size: int
    max_batches: int | None = None

    def limit(self, rows: int) -> int:
        return min(rows, self.max_batches * self.batch_size) if self.max_batches else rows
