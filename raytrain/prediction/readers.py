"""Reads the inputs of each kind of data, and turns them into the columns that training had."""

import functools
import itertools
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from raytrain.config.formats import FORMATS
from raytrain.config.sequences import TextsSettings
from raytrain.data.arrays import Columns
from raytrain.data.files.decoding import lines_of
from raytrain.data.files.records.formats import find_column, format_of, read_records
from raytrain.data.files.records.segment import Record, Reject, Segment
from raytrain.data.images.pixels import SUFFIXES, to_pixels
from raytrain.data.images.schema import ImageSchema
from raytrain.data.sequences.columns import read_rows_of
from raytrain.data.sequences.rows import as_text
from raytrain.data.sequences.schema import TextsSchema
from raytrain.data.tables.columns import require_one_decimal_mark
from raytrain.data.tables.schema import TableSchema
from raytrain.data.text.documents import BadRecord
from raytrain.errors import InputError
from raytrain.prediction.inputs import (
    Input,
    Row,
    files_of,
    is_table,
    problem_of,
    require_columns,
    rows_of,
    shown,
    source_at,
)
from raytrain.storage.location import Location

_TABLE_BLOCK_ROWS = 2048
_FETCHES_AT_ONCE = 16


class Reader(ABC):
    """`inputs` runs in the command's process. `load` and `collate` may run in a worker."""

    total: int | None = None
    """How many inputs there are, if that is known before they are read."""
    has_rows = True
    """Whether any input is a row within a file."""

    @abstractmethod
    def inputs(self) -> Iterator[Input]: ...

    def load(self, inputs: list[Input]) -> list[Input]:
        """Decodes some inputs that have no error yet. One that fails gets its error."""
        return inputs

    @abstractmethod
    def collate(self, contents: list[Any]) -> Any:
        """Joins the contents of loaded inputs into a slice's columns."""


class ImageReader(Reader):
    """Reads image files, and tables that hold images or their paths."""

    def __init__(self, names: Sequence[str], schema: ImageSchema, encoding: str, keep: Sequence[str]) -> None:
        self._schema = schema
        self._encoding = encoding
        self._keep = keep
        self._files = [url for name in names for url in files_of(name, _is_image, is_table)]
        self.has_rows = any(not _is_image(url) and is_table(url) for url in self._files)
        self.total = None if self.has_rows else len(self._files)

    def inputs(self) -> Iterator[Input]:
        for url in self._files:
            if self.has_rows and is_table(url):
                yield from (self._image_in(row, url) for row in _table_rows(url, self._encoding, None, self._keep))
            else:
                yield Input({"file": shown(url)}, url)

    def load(self, inputs: list[Input]) -> list[Input]:
        if any(isinstance(each.content, str) and "://" in each.content for each in inputs):
            with ThreadPoolExecutor(_FETCHES_AT_ONCE) as pool:
                inputs = list(pool.map(_fetched, inputs))
        return [each if each.error else self._decoded(each) for each in inputs]

    def collate(self, contents: list[Any]) -> Columns:
        return {"image": np.stack(contents)}

    def _decoded(self, image: Input) -> Input:
        schema = self._schema
        origin = image.origin
        name = f"in {origin['file']}, row {origin['row']}" if "row" in origin else origin["file"]
        picture = Path(image.content) if isinstance(image.content, str) else image.content
        try:
            return Input(origin, to_pixels(picture, name, schema.shape, schema.levels, crop=schema.crop))
        except InputError as error:
            return Input(origin, error=problem_of(error, ""))

    def _image_in(self, row: Input, table: str) -> Input:
        """Takes a row's first cell that holds an image's bytes, its pixels, or its path from the table's folder."""
        if row.error:
            return row
        for cell in row.content.values.values():
            cell = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell
            if isinstance(cell, bytes):
                return row._replace(content=cell)
            if isinstance(cell, np.ndarray) and cell.dtype == np.uint8 and cell.ndim in (2, 3):
                return row._replace(content=np.atleast_3d(cell))
            if isinstance(cell, str) and _is_image(cell.strip()):
                path = cell.strip().replace("\\", "/")
                return row._replace(content=path if "://" in path else posixpath.join(posixpath.dirname(table), path))
        return Input(row.origin, error=f"{row.content.where}: no cell holds an image, or the path of one.")


class TableReader(Reader):
    """Reads the rows of tables. Cells are converted in large blocks, which is many times quicker."""

    def __init__(
        self, names: Sequence[str], schema: TableSchema, keys: list[str], settings: Any, keep: Sequence[str]
    ) -> None:
        self._schema = schema
        self._keys = keys
        self._settings = settings
        self._keep = keep
        self._columns = schema.sources(keys)
        self._files = [url for name in names for url in files_of(name, is_table)]

    def inputs(self) -> Iterator[Input]:
        for url in self._files:
            marks: dict[str, tuple[str, str]] = {}
            rows = _table_rows(url, self._settings.encoding, self._columns, self._keep)
            while block := list(itertools.islice(rows, _TABLE_BLOCK_ROWS)):
                converted = iter(self._converted([row for row in block if not row.error], marks))
                require_one_decimal_mark(marks)
                yield from (row if row.error else next(converted) for row in block)

    def collate(self, contents: list[Any]) -> Columns:
        return {key: np.stack([content[key] for content in contents]) for key in self._keys}

    def _converted(self, rows: list[Input], marks: dict[str, tuple[str, str]]) -> list[Input]:
        """Converts all the rows at once, or if that fails each half, until the bad ones stand alone."""
        if not rows:
            return []
        try:
            tensors = self._tensors([row.content for row in rows], marks)
        except InputError as error:
            if len(rows) == 1:
                return [Input(rows[0].origin, error=str(error))]
            return self._converted(rows[: len(rows) // 2], marks) + self._converted(rows[len(rows) // 2 :], marks)
        return [Input(row.origin, {key: tensors[key][index] for key in tensors}) for index, row in enumerate(rows)]

    def _tensors(self, rows: list[Row], marks: dict[str, tuple[str, str]]) -> Columns:
        arrays = {}
        for name in self._columns:
            column = self._schema.reader(name, self._settings.missing == "nan")
            cells = [row.values.get(find_column(name, row.values) or name) for row in rows]
            arrays[name] = column.read(cells, lambda index: rows[index].where)
            marks |= column.marks
        return self._schema.joined(arrays, self._keys)


class TextReader(Reader):
    """Reads the texts of tables, or the lines of plain text."""

    def __init__(self, names: Sequence[str], schema: TextsSchema, settings: TextsSettings, keep: Sequence[str]) -> None:
        self._schema = schema
        self._encoding = settings.encoding
        self._keep = keep
        self._files = [url for name in names for url in files_of(name, is_table, bool)]

    def inputs(self) -> Iterator[Input]:
        for url in self._files:
            source = source_at(url)
            segment = Segment(source, format_of(source), self._encoding)
            yield from rows_of(url, functools.partial(self._records, segment), _locator(segment), self._keep)

    def load(self, inputs: list[Input]) -> list[Input]:
        return list(map(self._texts, inputs))

    def collate(self, contents: list[Any]) -> Columns:
        return self._schema.inputs_of(contents)

    def _records(self, segment: Segment, reject: Reject) -> Iterator[Record]:
        columns = self._schema.text_columns
        if segment.format != "text":
            records = read_rows_of(segment, columns, reject)
            first = list(itertools.islice(records, 1))
            for _, record in first:
                require_columns(segment.file, [*columns, *self._keep], list(record))
            return itertools.chain(first, records)
        if len(columns) > 1:
            raise InputError(f"{segment.file} has no columns, and the model takes {' and '.join(columns)}.")
        return enumerate(({columns[0]: line} for line in lines_of(segment.text(), segment.where)), 1)

    def _texts(self, row: Input) -> Input:
        values = row.content.values
        try:
            if missing := [name for name in self._schema.text_columns if not find_column(name, values)]:
                raise BadRecord(f"it has no column {missing[0]!r}")
            texts = [as_text(values[find_column(name, values)], f"its {name}") for name in self._schema.text_columns]
        except BadRecord as problem:
            return Input(row.origin, error=f"{row.content.where}: {problem}.")
        return Input(row.origin, tuple(texts))


def _is_image(url: str) -> bool:
    return (url.partition("?")[0] if url.startswith("http") else url).lower().endswith(SUFFIXES)


def _fetched(image: Input) -> Input:
    if not isinstance(image.content, str) or "://" not in image.content:
        return image
    try:
        content = Location(image.content).read()
    except InputError as error:
        return Input(image.origin, error=problem_of(error, image.content))
    return Input(image.origin, content, None if content is not None else f"{shown(image.content)} does not exist.")


def _table_rows(url: str, encoding: str, wanted: Sequence[str] | None, keep: Sequence[str]) -> Iterator[Input]:
    """Reads the `wanted` columns, or all."""
    source = source_at(url)
    segment = Segment(source, format_of(source), encoding)

    def choose(present: Sequence[str], _: Sequence[str]) -> Sequence[str]:
        found = require_columns(source, [*(wanted or ()), *keep], present)
        return present if wanted is None else found

    def read(reject: Reject) -> Iterator[Record]:
        if segment.format == "text":
            suffixes = ", ".join(spec.suffixes[0] for spec in FORMATS.values())
            raise InputError(f"{source} is not a table, whose name ends in one of {suffixes}.")
        return read_records(segment, choose, reject)

    return rows_of(url, read, _locator(segment), keep)


def _locator(segment: Segment) -> Callable[[int], str]:
    """Does what `Segment.where` does, quickly enough for every row."""
    prefix = segment.where(0).removesuffix("0")
    return lambda number: f"{prefix}{number}"
