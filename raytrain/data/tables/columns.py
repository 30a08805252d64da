"""Reads one column of a table, and chooses the type that loses none of its values."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from raytrain.data.arrays import Array
from raytrain.data.files.decoding import Where
from raytrain.data.labels import NO_LABEL, as_name
from raytrain.data.tables.cells import as_array, as_numbers, classified
from raytrain.errors import InputError

MAX_CATEGORIES = 1_000_000
# What a column may hold, with the kinds of cell that belong in it.
_KINDS = {"names": {"name"}, "times": {"time"}, "lists": {"list"}, "numbers": {"whole", "decimal", "comma", "bool"}}
_HOLDERS = {kind: holds for holds, kinds in _KINDS.items() for kind in kinds}
_OR_ELSE = "list the column in data.categories; or leave it out of data.columns."
_FLOAT32 = np.finfo(np.float32)


class Column:
    """Turns one column's cells into arrays, a block at a time, and keeps what it takes to choose the column's type."""

    def __init__(
        self, name: str, holds: str | None, allows_missing: bool, is_label: bool, fixed: Sequence[str] | None = None
    ) -> None:
        """`holds` is None where `guess` is to find it. `fixed` are a trained model's categories."""
        self.name = name
        self.holds = holds
        self.is_label = is_label
        self.shape: tuple[int, ...] | None = None
        self.codes = {as_name(category): index for index, category in enumerate(fixed or ())}
        self.places: dict[str, str] = {}
        """Where each of a label column's names first occurs."""
        self.marks: dict[str, tuple[str, str]] = {}
        """The first cell with a decimal comma, and the first whose point may mark thousands, with their places."""
        self._allows_missing = allows_missing
        self._is_fixed = fixed is not None
        self._is_guessed = holds is None
        self._dtype_kinds: set[str] = set()
        self._at_risk = [np.zeros(0)]
        self._too_long: str | None = None

    def guess(self, values: Sequence[Any]) -> None:
        """Sets `holds` by the majority of cells, so that a message points at the odd one even when that comes first."""
        kinds = classified(values)[1]
        if votes := [_HOLDERS.get(kind, "numbers") for kind in kinds if kind != "missing"]:
            self.holds = statistics.mode(votes)
        if self.holds == "lists":
            self.shape = getattr(as_array(values[list(kinds).index("list")]), "shape", None)

    @property
    def has_floats(self) -> bool:
        return "f" in self._dtype_kinds

    def dtype(self, joins_floats: bool) -> str:
        """The type to store the column in. With `joins_floats`, its whole numbers must survive as floats too."""
        values = np.concatenate(self._at_risk)
        are_ids = bool((values % 1 == 0).all() and (abs(values) < 2**63).all())
        if self.has_floats or joins_floats:
            if self._too_long:
                raise InputError(f"{self._too_long} is too long to go with decimals or gaps. Shorten it; or {_OR_ELSE}")
            must_be_exact = not joins_floats and (are_ids or self.holds == "times")
            if _needs_float64(values, must_be_exact):
                return "float64"
        if self.has_floats:
            return "float32"
        return "bool" if self._dtype_kinds == {"b"} else "int64"

    def categories(self) -> list[str]:
        """The column's names, sorted, so that they do not depend on the order of the rows."""
        names = sorted(self.codes)
        are_numbers = set(classified(names)[1]) <= {"whole", "decimal"}
        return sorted(names, key=float) if are_numbers else names

    def read(self, values: Sequence[Any], where: Where) -> Array:
        """Converts a block of cells to numbers. Names get codes in the order that they are first seen."""
        text, kinds = classified(values)

        def cell(index: int) -> str:
            return f"{where(index)}: {str(values[index])[:40]!r} in the column {self.name}"

        allowed = {"missing", *_KINDS[self.holds or "numbers"]}
        if self.holds == "times" and not self._is_guessed and "time" not in kinds:
            allowed |= _KINDS["numbers"]  # A served model is sent the seconds.
        odd = set(kinds) - allowed
        if odd and (self._is_guessed or self.holds != "names"):
            index = min(map(list(kinds).index, odd))
            raise InputError(f"{cell(index)} is {self._problem(kinds[index])}; or {_OR_ELSE}")
        if self.holds == "names":
            return self._coded(values, kinds, where)
        numbers = self._lists(values, kinds, where) if self.holds == "lists" else self._numbers(text, kinds, cell)
        if not self._allows_missing and np.isnan(numbers).any():
            first = np.argwhere(np.isnan(numbers))[0, 0]
            raise InputError(f"{where(first)}: {self.name} has no value. Fill it in, or set data.missing=nan.")
        points = np.asarray(pc.match_substring_regex(text, r"^[-+]?[1-9]\d{0,2}\.\d{3}$"))
        for mark, found in (("comma", kinds == "comma"), ("point", points)):
            if mark not in self.marks and found.any():
                index = int(found.argmax())
                if isinstance(values[index], str):
                    self.marks[mark] = where(index), values[index]
        self._dtype_kinds.add(numbers.dtype.kind)
        self._at_risk.append(_values_at_risk(numbers))
        return numbers

    def without_class(self, place: str) -> InputError:
        return InputError(f"{place}: {self.name} has no class. Fill it in, or remove the row.")

    def _problem(self, kind: str) -> str:
        """Says why a cell of this kind does not belong in the column."""
        if kind == "unclear date" or self.holds == "times":
            return "not a plain date. Write dates as 2024-01-31 or 2024-01-31 09:30:00"
        if kind == "unclear number":
            return "not a plain number: its marks may be for decimals, thousands or a unit. Write numbers as 1234.5"
        if self.holds == "numbers":
            return "not a plain number. Write numbers as 1234.5"
        return f"a {_HOLDERS[kind][:-1]} among {self.holds}. Correct it"

    def _coded(self, values: Sequence[Any], kinds: Array, where: Where) -> Array:
        """The code of each name, or -1 for a label that a trained model does not have as a class."""
        codes = []
        for index, name in enumerate(map(as_name, values)):
            if kinds[index] == "bool":
                name = name.lower()
            elif self._is_fixed and name not in self.codes and kinds[index] in ("decimal", "comma"):
                # The model may know 1.50 as 1.5.
                name = as_name(float(name.replace(",", ".").replace("−", "-")))
            if self.is_label and self._is_fixed and not name:
                raise self.without_class(where(index))
            if name not in self.codes and not self._is_fixed:
                self.codes[name] = len(self.codes)
                if self.is_label:
                    self.places[name] = where(index)
            elif name not in self.codes and not (self.is_label and name == NO_LABEL):
                raise InputError(f"{where(index)}: the model has never seen {name!r} in {self.name}. Remove the row.")
            codes.append(self.codes.get(name, -1))
        if len(self.codes) > MAX_CATEGORIES:
            raise InputError(f"{self.name} has over {MAX_CATEGORIES:,} different names. Leave it out of data.columns.")
        return np.array(codes, np.int64)

    def _numbers(self, text: Any, kinds: Array, cell: Where) -> Array:
        def out_of_range(index: int) -> InputError:
            return InputError(f"{cell(index)} is out of range. Correct it; or {_OR_ELSE}")

        try:
            numbers = as_numbers(text, kinds)
        except ValueError:
            raise out_of_range(_first_unreadable(text, kinds)) from None
        # From 2**53 on, a float64 cannot hold every whole number.
        for index in np.flatnonzero(abs(numbers.astype(np.float64)) >= 2**53).tolist():
            written = text[index].as_py()
            if np.isinf(numbers[index]) and written[-1].isdigit():
                raise out_of_range(index)
            if kinds[index] == "whole" and int(written) != float(written):
                self._too_long = self._too_long or cell(index)
                break
        return numbers

    def _lists(self, values: Sequence[Any], kinds: Array, where: Where) -> Array:
        arrays = []
        for index, value in enumerate(values):
            array = np.full(self.shape or (), np.nan) if kinds[index] == "missing" else as_array(value)
            if array is None:
                raise InputError(f"{where(index)}: {self.name} is not a list of numbers. Correct it; or {_OR_ELSE}")
            if array.shape != self.shape:
                raise InputError(
                    f"{where(index)}: {self.name} has the shape {array.shape} here, and {self.shape} above. "
                    "Pad the lists to one length, or use a Dataset of your own."
                )
            arrays.append(array)
        return np.array(arrays)


def require_one_decimal_mark(marks: dict[str, tuple[str, str]]) -> None:
    """Takes the `marks` of one file's columns. With decimal commas, 1.234 may be a thousand times what it seems."""
    if len(marks) > 1:
        place, point = marks["point"]
        raise InputError(
            f"{place}: the point in {point!r} may mark thousands, since {marks['comma'][1]!r} has a "
            "decimal comma. Save the file without thousands separators, and with one kind of decimal mark."
        )


def _first_unreadable(text: Any, kinds: Array) -> int:
    for index in range(len(text)):
        try:
            as_numbers(text[index : index + 1], kinds[index : index + 1])
        except ValueError:
            return index
    return 0


def _values_at_risk(numbers: Array) -> Array:
    """The distinct values, if float32 may harm them: if they are large, tiny, or close together for their size."""
    finite = numbers[np.isfinite(numbers)].astype(np.float64)
    peak = abs(finite).max(initial=0)
    is_safe = not peak or (float(_FLOAT32.tiny) < peak < 2**16 and peak < 1000 * np.ptp(finite))
    return finite[:0] if is_safe else np.unique(finite)


def _needs_float64(numbers: Array, must_be_exact: bool) -> bool:
    """Whether float32 would merge times or ids. Decimals that meet by chance in their seventh digit don't count."""
    distinct = _values_at_risk(numbers)
    if not distinct.size:
        return False
    if not float(_FLOAT32.tiny) < abs(distinct).max() <= float(_FLOAT32.max):
        return True
    rounded = distinct.astype(np.float32)
    if must_be_exact and (rounded != distinct).any():
        return True
    lost_gaps = np.diff(distinct)[np.diff(rounded) == 0]
    return bool((lost_gaps >= 1).any() or len(lost_gaps) > len(distinct) / 10)
