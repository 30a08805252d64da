"""One column of a table as it is read: the kind of its values, and the values themselves."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from raytrain.data.shards import Array
from raytrain.data.tables.cells import as_name, looks_like_a_number, parse_cell
from raytrain.errors import InputError

MAX_CATEGORIES = 1_000_000

Where = Callable[[int], str]
"""From an index in a block of values to its place in a message."""


class Column:
    def __init__(
        self, name: str, is_named: bool | None, allows_missing: bool, fixed: Sequence[str] | None = None
    ) -> None:
        """`is_named` is None where the values are to show it. `fixed` are a trained model's categories."""
        self.name, self.is_named, self._allows_missing, self._is_fixed = (
            name,
            is_named,
            allows_missing,
            fixed is not None,
        )
        self._is_guessed = is_named is None
        self.codes = {category: index for index, category in enumerate(fixed or ())}
        self.shape: tuple[int, ...] | None = None
        self._kinds: set[str] = set()

    @property
    def dtype(self) -> str:
        if self.is_named:
            return "int64"
        return "float32" if "f" in self._kinds else "bool" if self._kinds == {"b"} else "int64"

    def categories(self) -> list[str]:
        """In an order that does not depend on the order of the rows."""
        if self._is_fixed:
            return list(self.codes)
        are_numbers = all(isinstance(parse_cell(name), int | float) for name in self.codes)
        return sorted(self.codes, key=parse_cell if are_numbers else str)

    def read(self, values: Sequence[Any], where: Where) -> Array:
        """Numbers; or for names, codes in the order that they were first seen."""
        cells = [parse_cell(value) for value in values]
        if self.is_named is None:
            # By the majority, so that a message points at the odd cell even when that comes first.
            votes = [isinstance(cell, str) and not looks_like_a_number(cell) for cell in cells if cell is not None]
            self.is_named = statistics.mode(votes or [False])
        for index, cell in enumerate(cells):
            is_text = isinstance(cell, str)
            if (
                cell is not None
                and (is_text != self.is_named or (is_text and looks_like_a_number(cell)))
                and (self._is_guessed or not self.is_named)
            ):
                raise self._not_uniform(values[index], where(index))
        return self._coded(values, where) if self.is_named else self._numbers(cells, where)

    def _not_uniform(self, value: Any, place: str) -> InputError:
        problem = (
            "a number among names" if self.is_named and not isinstance(parse_cell(value), str) else "not a plain number"
        )
        return InputError(
            f"{place}: {str(value)[:40]!r} in the column {self.name} is {problem}. Write numbers as 1234.5; "
            "or list the column in data.categories; or leave it out of data.columns."
        )

    def _coded(self, values: Sequence[Any], where: Where) -> Array:
        names = [as_name(value) for value in values]
        for index, name in enumerate(names):
            if name not in self.codes:
                if self._is_fixed:
                    raise InputError(
                        f"{where(index)}: the model has never seen {name!r} in {self.name}. Remove the row."
                    )
                self.codes[name] = len(self.codes)
        if len(self.codes) > MAX_CATEGORIES:
            raise InputError(f"{self.name} has over {MAX_CATEGORIES:,} different names. Leave it out of data.columns.")
        self.shape = ()
        return np.array([self.codes[name] for name in names], np.int64)

    def _numbers(self, cells: list[Any], where: Where) -> Array:
        for index, cell in enumerate(cells):
            if not self._allows_missing and (cell is None or (isinstance(cell, np.ndarray) and np.isnan(cell).any())):
                raise InputError(f"{where(index)}: {self.name} has no value. Fill it in, or set data.missing=nan.")
            shape = getattr(cell, "shape", ())
            if self.shape is None and cell is not None:
                self.shape = shape
            if cell is not None and shape != self.shape:
                raise InputError(
                    f"{where(index)}: {self.name} has the shape {shape} here, and {self.shape} above. "
                    "Pad the lists to one length, or use a Dataset of your own."
                )
        self.shape = self.shape or ()
        numbers = np.array([np.full(self.shape, np.nan) if cell is None else cell for cell in cells])
        self._kinds.add("f" if numbers.dtype == object else numbers.dtype.kind)
        return numbers.astype(float) if numbers.dtype == object else numbers
