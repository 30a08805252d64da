"""Turns rows of many lengths into a slice's arrays."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from raytrain.data.arrays import Array, Columns, lengths_of, select_rows
from raytrain.data.batches.base import Batches, Lanes, Position

Width = Callable[[int], int]
"""Gives the width that rows are padded to, from the length of the longest."""

_SMALLEST_STEADY_WIDTH = 32


@dataclass(frozen=True)
class Collation:
    """This says how ragged rows become the arrays of a slice, and so which rows should share one."""

    arrange: Callable[[Columns, Width], Columns]
    max_length: int
    packs: bool = False
    """Whether a slice costs as much as its tokens. Otherwise every row costs as much as the longest."""
    steady: bool = False
    """Whether widths are rounded up to a power of two, so that a compiler meets few shapes."""
    costly_length: float = math.inf
    """The length at which a packed row's attention costs as much as the rest of its work."""

    def __call__(self, rows: Columns) -> Columns:
        return self.arrange(rows, self._width)

    def order(self, rows: Columns) -> Array:
        """Orders a batch so that its slices have equal work if they are packed, and else little padding."""
        lengths = np.stack([lengths_of(column) for column in rows.values() if column.dtype == object])
        costs = (lengths + lengths**2 // self.costly_length).sum(0)
        longest_first = np.argsort(-costs, kind="stable")
        return np.array(_balanced(longest_first.tolist(), costs.tolist())) if self.packs else longest_first

    def _width(self, longest: int) -> int:
        if not self.steady:
            return longest
        return min(max(1 << (longest - 1).bit_length(), _SMALLEST_STEADY_WIDTH), max(longest, self.max_length))


class CollatedBatches(Batches):
    """Collates other batches' ragged rows. The order within a batch depends on that batch alone."""

    def __init__(self, batches: Batches, collation: Collation) -> None:
        self.per_epoch = batches.per_epoch
        self.batch_size = batches.batch_size
        self._batches = batches
        self._collation = collation
        self._ordered = functools.lru_cache(1)(self._read_ordered)

    def size(self, position: Position) -> int:
        return self._batches.size(position)

    def read(self, position: Position, start: int, stop: int) -> Columns:
        return self._collation(select_rows(self._ordered(position), slice(start, stop)))

    def _read_ordered(self, position: Position) -> Columns:
        rows = self._batches.read(position, 0, self.size(position))
        return select_rows(rows, self._collation.order(rows))


def collated_lanes(lanes: Lanes, collation: Collation) -> Lanes:
    return Lanes(lanes.count, lambda lane: map(collation, lanes.read(lane)))


def padded(column: Array, width: Width, fill: int) -> Array:
    """Pads a ragged column on the right, to (rows, width)."""
    lengths = lengths_of(column)
    rows = np.full((len(column), width(int(lengths.max()))), fill, np.int64)
    rows[np.arange(rows.shape[1]) < lengths[:, None]] = np.concatenate(column)
    return rows


def _balanced(rows: list[int], costs: list[float]) -> list[int]:
    """Deals rows, which come longest first, into two halves of about equal cost, and then each half in that way."""
    if len(rows) < 3:
        return rows
    halves: tuple[list[int], list[int]] = [], []
    room = [(len(rows) + 1) // 2, len(rows) // 2]
    totals = [0.0, 0.0]
    for row in rows:
        half = min((half for half in (0, 1) if len(halves[half]) < room[half]), key=totals.__getitem__)
        halves[half].append(row)
        totals[half] += costs[row]
    return _balanced(halves[0], costs) + _balanced(halves[1], costs)
