"""Reads a table's files in blocks, checks each column's cells, and finds the table's schema."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from raytrain.config.data import TableSettings
from raytrain.config.formats import FORMATS
from raytrain.config.section import SettingError, suggestion
from raytrain.data.arrays import Array, Columns
from raytrain.data.files.decoding import Where
from raytrain.data.files.records.formats import find_column, format_of, read_records
from raytrain.data.files.records.segment import Segment
from raytrain.data.files.sources import Files, Source, all_files
from raytrain.data.labels import (
    NO_LABEL,
    MultiLabel,
    declared_classes,
    find_multi_label,
    minus_one_is_a_class,
    multi_hot,
)
from raytrain.data.tables.columns import Column, require_one_decimal_mark
from raytrain.data.tables.schema import TableSchema, columns_of
from raytrain.errors import InputError

_BLOCK_ROWS = 4096


class TableReader:
    """Reads every split through one set of columns, and keeps the blocks in scratch files.

    Call `survey`, then `read` for each split, then `schema`, and last `blocks`.
    """

    def __init__(self, settings: TableSettings, known: TableSchema | None, scratch: Path) -> None:
        self._settings = settings
        self._known = known
        self._scratch = scratch
        self._allows_missing = settings.missing == "nan"
        self._tensors = dict(known.tensors if known else settings.columns)
        self._label: str | None = None
        self._weight: str | None = None
        self._stored: dict[str, list[Path]] = defaultdict(list)
        self._final_codes: dict[str, Array] = {}
        self.columns = {name: known.reader(name, self._allows_missing) for name in known.columns} if known else {}

    def survey(self, files: Files) -> None:
        """Reads as far as it takes to see what each column holds. Any other kind of cell is then refused."""
        blocks = (block for split in files for file in files[split] for block, _ in self._cells(split, file))
        for block in blocks:
            for name, column in self.columns.items():
                if not column.holds:
                    column.guess(block[name])
            if all(column.holds for column in self.columns.values()):
                return

    def read(self, split: str, files: list[Source]) -> int:
        """Reads a split into scratch files, and returns the number of its rows."""
        count = 0
        for file in files:
            for block, where in self._cells(split, file):
                arrays = [column.read(block[name], where) for name, column in self.columns.items()]
                path = self._scratch / f"{split}-{count}.npz"
                np.savez(path, *arrays)
                self._stored[split].append(path)
                count += len(arrays[0])
            self._require_one_decimal_mark()
        if not count:
            raise SettingError(split, f"has no rows: {files[0]} is empty. Name a file with some.")
        return count

    def schema(self, files: Files) -> TableSchema:
        """Fixes each column's type and categories from all that was read, unless they are known."""
        if self._known:
            if self._known.multi_label:
                label = self.columns[str(self._known.tensors[str(self._known.label)])]
                self._final_codes[label.name] = _vectors(label, self._known.multi_label, self._known.classes)
            return self._known
        multi_label = None
        joined_with_floats = set()
        for names in self._tensors.values():
            if isinstance(names, list) and any(self.columns[name].has_floats for name in names):
                joined_with_floats.update(names)
        described: dict[str, dict[str, Any]] = {}
        for name, column in self.columns.items():
            described[name] = {"dtype": column.dtype(name in joined_with_floats), "shape": list(column.shape or ())}
            if column.holds == "times":
                described[name]["holds"] = column.holds
            elif column.is_label and (multi_label := self._multi_label(column)):
                classes = multi_label.classes(column.places)
                classes = self._declared(column, classes, all_files(files)[0]) or classes
                described[name] = {"dtype": "int8", "shape": [len(classes)], "categories": classes}
                self._final_codes[name] = _vectors(column, multi_label, classes)
            elif column.holds == "names":
                categories = self._categories(column, all_files(files)[0])
                described[name]["categories"] = categories
                codes = {category: code for code, category in enumerate(categories)}
                self._final_codes[name] = np.array([codes.get(category, -1) for category in column.codes])
        return TableSchema(self._tensors, described, self._label, self._weight, multi_label)

    def blocks(self, split: str) -> Iterator[Columns]:
        """Yields a split's stored blocks, with the codes that the schema gives to names."""
        for path in self._stored[split]:
            with np.load(path) as arrays:
                block = dict(zip(self.columns, arrays.values(), strict=True))
            yield block | {name: codes[block[name]] for name, codes in self._final_codes.items()}

    def _is_listed(self, column: Column) -> bool:
        """Whether `data.categories` lists a column. The rules for labels then do not apply to it."""
        return any(find_column(listed, [column.name]) for listed in self._settings.categories)

    def _multi_label(self, column: Column) -> MultiLabel | None:
        wanted = self._settings.multi_label
        found = find_multi_label(column.places, wanted) if wanted or not self._is_listed(column) else None
        if "" in column.places and not (found and found.classes(column.places)):
            raise column.without_class(column.places[""])
        return found

    def _categories(self, column: Column, first_file: Source) -> list[str]:
        names = column.categories()
        if not column.is_label or self._is_listed(column):
            return names
        if declared := self._declared(column, names, first_file):
            return declared
        return names if minus_one_is_a_class(names, column.name) else [name for name in names if name != NO_LABEL]

    def _declared(self, column: Column, names: list[str], file: Source) -> list[str] | None:
        """The numbers of all the classes that a Parquet file declares, if the labels are among them."""
        if format_of(file) != "parquet":
            return None
        declared = declared_classes(pq.read_schema(file.fetch(self._scratch)), column.name)
        if declared and set(names) <= set(map(str, range(-1, len(declared)))):
            return list(map(str, range(len(declared))))
        return None

    def _require_one_decimal_mark(self) -> None:
        marks: dict[str, tuple[str, str]] = {}
        for column in self.columns.values():
            marks |= column.marks
            column.marks = {}
        require_one_decimal_mark(marks)

    def _cells(self, split: str, file: Source) -> Iterator[tuple[dict[str, list[Any]], Where]]:
        """Yields each block's cells by column, and a function that locates one of its rows in the file."""
        segment = Segment(file, format_of(file), self._settings.encoding)
        if segment.format == "text":
            suffixes = ", ".join(spec.suffixes[0] for spec in FORMATS.values())
            raise SettingError(split, f"includes {file}. A table's name ends in one of {suffixes}.")
        in_file: dict[str, str] = {}

        def choose(present: Sequence[str], _: Sequence[str]) -> list[str]:
            if not self.columns:
                self._plan(present)
            for name in self.columns:
                if (found := find_column(name, present)) is None:
                    raise InputError(f"{file} has no column {name!r}. {suggestion(name, present)}")
                in_file[name] = found
            return list(dict.fromkeys(in_file.values()))

        records = read_records(segment, choose, segment.refuse)
        while block := list(itertools.islice(records, _BLOCK_ROWS)):
            cells = {name: [row.get(in_file[name]) for _, row in block] for name in self.columns}
            yield cells, lambda index: segment.where(block[index][0])

    def _plan(self, present: Sequence[str]) -> None:
        """Decides which columns to read, from the settings and the columns that the first file has."""
        self._tensors = self._tensors or {name: name for name in present}
        self._label = self._tensor_for(self._settings.label_column)
        self._weight = self._tensor_for(self._settings.weight_column)
        names = columns_of(self._tensors.values())
        label_column = self._tensors.get(self._label or "")
        categorical = {label_column}
        for category in self._settings.categories:
            if (name := find_column(category, names)) is None:
                raise SettingError("categories", f"has {category!r}, which is not read. {suggestion(category, names)}")
            categorical.add(name)
        for name in names:
            holds = "names" if name in categorical else None
            self.columns[name] = Column(name, holds, self._allows_missing, is_label=name == label_column)

    def _tensor_for(self, column: str | None) -> str | None:
        """The name of the tensor that holds this column alone. If there is none, one is added."""
        if not column:
            return None
        for name, source in self._tensors.items():
            if isinstance(source, str) and find_column(column, [source]):
                return name
        self._tensors.setdefault(column, column)
        return column


def _vectors(column: Column, multi_label: MultiLabel, classes: list[str]) -> Array:
    """The vector of each of a label column's codes: (codes, classes)."""
    indices = {NO_LABEL: -1} | {name: index for index, name in enumerate(classes)}
    rows = []
    for label, place in column.places.items():
        names = multi_label.names(label, place)
        if unknown := set(names) - indices.keys():
            raise InputError(f"{place}: the model has never seen {min(unknown)!r} in {column.name}. Remove the row.")
        rows.append([indices[name] for name in names])
    return multi_hot(rows, len(classes))
