"""Reads the classes or the numbers that go with texts."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from raytrain.config.sequences import TextsSettings
from raytrain.data.arrays import Array
from raytrain.data.labels import (
    NO_LABEL,
    MultiLabel,
    as_name,
    find_multi_label,
    minus_one_is_a_class,
    multi_hot,
    sorted_names,
)
from raytrain.data.tables.cells import as_numbers, classified
from raytrain.data.text.documents import BadRecord
from raytrain.errors import InputError

_MAX_CLASSES = 100_000
_MAX_FRACTIONAL_CLASSES = 11


class Labels:
    """Gives each label a code as it is first seen. Once all are read, it maps the codes to classes."""

    def __init__(self, column: str, settings: TextsSettings) -> None:
        self._column = column
        self._wants_several = settings.multi_label
        self._codes: dict[str, int] = {}
        self._places: dict[str, str] = {}

    def code(self, cell: Any, where: Callable[[], str]) -> int:
        """`where` gives the row's place, which is looked up only for a new label."""
        name = as_name(cell)
        name = name.lower() if name.lower() in ("true", "false") else name
        if name not in self._codes:
            if len(self._codes) == _MAX_CLASSES:
                raise InputError(f"{self._column} has over {_MAX_CLASSES:,} labels. Check data.label_column.")
            self._codes[name] = len(self._codes)
            self._places[name] = where()
        return self._codes[name]

    def classes(self) -> tuple[list[str], MultiLabel | None]:
        if multi_label := find_multi_label(self._places, self._wants_several):
            return multi_label.classes(self._places), multi_label
        names = set(self._codes) - {""}
        kinds = set(classified(list(names))[1])
        is_fractional = kinds <= {"whole", "decimal", "comma"} and kinds != {"whole"}
        if is_fractional and len(names) > _MAX_FRACTIONAL_CLASSES:
            raise InputError(
                f"The column {self._column!r} holds {len(names):,} different numbers with fractions, which are no "
                "classes. Set task.kind=regression, or name another in data.label_column."
            )
        if not minus_one_is_a_class(names, self._column):
            names.discard(NO_LABEL)
        return sorted_names(names), None

    def lookup(self, classes: list[str], multi_label: MultiLabel | None) -> Array:
        """Returns each code's class, or its vector of classes. That of a row without a label is -1."""
        indices = {NO_LABEL: -1} | {name: index for index, name in enumerate(classes)}
        rows = []
        for label, place in self._places.items():
            names = multi_label.names(label, place) if multi_label else [label or NO_LABEL]
            if unknown := set(names) - indices.keys():
                raise InputError(f"{place}: the model has never seen the class {min(unknown)!r}. Remove the row.")
            rows.append([indices[name] for name in names])
        return multi_hot(rows, len(classes)) if multi_label else np.array(rows, np.int64).reshape(-1)


def number_in(cell: Any, column: str) -> float:
    """Reads a number with a decimal point or comma. One whose comma may mark thousands is refused."""
    try:
        number = float(str(cell))
    except ValueError:
        text, kinds = classified([cell])
        number = float(as_numbers(text, kinds)[0]) if kinds[0] in ("whole", "decimal", "comma", "bool") else math.nan
    if not abs(number) <= np.finfo(np.float32).max:
        raise BadRecord(f"its {column} is {str(cell or '')!r:.40}, which is not a plain number such as 1234.5")
    return number
