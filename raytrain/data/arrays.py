"""The form that rows take between a file and a batch: one NumPy array for each column."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Columns = dict[str, Array]
"""Arrays by name, whose first axes are the same rows. A ragged column is an array of objects: a vector for each row."""


def ragged(rows: Iterable[Any]) -> Array:
    return np.fromiter(rows, object)


def lengths_of(column: Array) -> Array:
    """The length of each row of a ragged column."""
    return np.fromiter(map(len, column), np.int64, len(column))


def row_count(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def select_rows(columns: Columns, rows: Array | slice) -> Columns:
    return {name: column[rows] for name, column in columns.items()}


def concatenate_rows(parts: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
