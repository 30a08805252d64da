"""What the classifier needs of a table: columns that are features, their statistics, and the classes' counts."""

import math
from typing import Any

import numpy as np

from raytrain.config.data import TableSettings
from raytrain.config.section import SettingError
from raytrain.data.arrays import Array, Columns, row_count
from raytrain.data.files.records.formats import find_column
from raytrain.data.labels import class_counts
from raytrain.data.tables.schema import TableSchema

# With fewer names than this, a column may well have a category for each row.
_FEW_NAMES = 20


def require_features(table: TableSchema, settings: TableSettings, rows: int) -> None:
    """Refuses a table without inputs, and free text or ids, whose codes would mean nothing for a new row."""
    if not table.inputs:
        raise SettingError("columns", "leaves the classifier nothing to read but the labels. Add a column.")
    for column in table.sources(table.inputs):
        count = len(table.columns[column].get("categories", ()))
        is_listed = any(find_column(listed, [column]) for listed in settings.categories)
        if count > max(_FEW_NAMES, rows / 2) and not is_listed:
            raise SettingError(
                "columns",
                f"includes {column}, whose {count:,} different values in {rows:,} rows look like text or ids. Name "
                "the other columns, or list it in data.categories. Text needs a Dataset of your own.",
            )


class Statistics:
    """Adds up the training rows block by block. Missing and infinite values do not count."""

    def __init__(self, table: TableSchema) -> None:
        self._table = table
        self._class_counts = np.zeros(len(table.classes), np.int64)
        self._sums = np.zeros((3, len(table.features())))
        """For each feature its count, and the sums of its distances from `_origin` and of their squares."""
        self._origin: Array | None = None

    def add(self, tensors: Columns) -> None:
        if not row_count(tensors):
            return
        self._class_counts += class_counts(tensors[str(self._table.label)], len(self._class_counts))
        parts = [tensors[name].reshape(row_count(tensors), -1) for name in self._table.inputs]
        features = np.concatenate(parts, 1, dtype=np.float64)
        is_finite = np.isfinite(features)
        if self._origin is None:  # Sums of squares from 0 would lose the spread of large values, such as times.
            self._origin = np.where(is_finite[0], features[0], 0)
        distances = np.where(is_finite, features - self._origin, 0)
        self._sums += [is_finite.sum(0), distances.sum(0), np.square(distances).sum(0)]

    def result(self) -> dict[str, list[Any]]:
        assert self._origin is not None
        count, total, squares = self._sums
        shift = total / np.maximum(1, count)
        variance = np.maximum(0, squares / np.maximum(1, count) - shift**2)
        return {
            "class_counts": self._class_counts.tolist(),
            "mean": _rounded(self._origin + shift),
            "deviation": _rounded(np.sqrt(variance)),
        }


def _rounded(values: Array) -> list[float]:
    """Drops the last digits, which depend on how the rows were cut into blocks and would reach the fingerprint."""
    return [float(f"{value:.8g}") if math.isfinite(value) else 0.0 for value in values.tolist()]
