"""Reads a table's blocks into scratch files, and writes them to shards once the type of every column is known."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from raytrain.config.data import TableSettings
from raytrain.config.formats import FORMATS
from raytrain.config.section import SettingError, suggestion
from raytrain.data.files.records.formats import data_files, find_column, format_of, read_records
from raytrain.data.files.records.segment import Segment
from raytrain.data.files.sources import Source
from raytrain.data.holding_out import hold_out_at_random
from raytrain.data.labels import (
    NO_LABEL,
    declared_classes,
    minus_one_is_a_class,
    note_look_alikes,
    require_single_labels,
)
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.schema import Schema
from raytrain.data.prepared.shards import Array, Columns
from raytrain.data.prepared.staging import Staging
from raytrain.data.tables.columns import Column, Where
from raytrain.data.tables.schema import TableSchema
from raytrain.errors import InputError

_BLOCK_ROWS = 4096


def prepare_table(
    settings: TableSettings, sources: dict[str, list[Source]], staging: Staging, schema: Schema | None
) -> Dataset:
    """With a `schema`, the rows take its types and categories."""
    known = schema if isinstance(schema, TableSchema) else None
    files = {split: data_files(each, split, staging.note) for split, each in sources.items()}
    reader = _Reader(settings, known, staging.scratch)
    reader.survey(files)
    blocks = {split: reader.read(split, each) for split, each in files.items()}
    table = known or reader.schema(files)
    final_codes = {}
    for name, column in reader.columns.items():
        note_look_alikes(name, column.codes, staging.note)
        if column.codes and not known:
            codes = {category: code for code, category in enumerate(table.columns[name]["categories"])}
            final_codes[name] = np.array([codes.get(category, -1) for category in column.codes])

    def labelled(split: str) -> Iterator[Columns]:
        for path, _ in blocks[split]:
            with np.load(path) as block:
                columns = dict(zip(reader.columns, block.values(), strict=True))
            tensors = table.joined(columns | {name: codes[columns[name]] for name, codes in final_codes.items()})
            yield {key: each[tensors[table.label] >= 0] for key, each in tensors.items()} if table.label else tensors

    counts: dict[str, dict[str, int]] = {}
    for split, stored in blocks.items():
        read, kept = sum(rows for _, rows in stored), 0
        held = np.zeros(read, bool)
        if split == "train" and not known and settings.held_out(read):
            digests = np.concatenate([_digests(tensors, table) for tensors in labelled(split)])
            held = hold_out_at_random(digests, settings.held_out(len(digests)), staging.note)
        for tensors in labelled(split):
            is_held = held[kept : kept + len(next(iter(tensors.values())))]
            kept += len(is_held)
            for name, chosen in ((split, ~is_held), ("valid", is_held)):
                if chosen.any():
                    staging.writer(name).add({key: tensor[chosen] for key, tensor in tensors.items()})
                    counts.setdefault(name, {"examples": 0})["examples"] += int(chosen.sum())
        if not kept:
            raise SettingError(split, "has no rows with a label: -1 marks them all. Name a file with some.")
        if kept < read:
            staging.note(f"Left {read - kept:,} rows out of data.{split}: -1 marks them as without a label.")
    return staging.finish(table, counts)


def _digests(tensors: Columns, table: TableSchema) -> Array:
    """Of each row's inputs. Adding 0 makes -0.0 equal to 0.0."""
    inputs = [each for name, each in tensors.items() if name not in (table.label, table.weight)] or tensors.values()
    flat = ((each + each.dtype.type(0)).reshape(len(each), math.prod(each.shape[1:])) for each in inputs)
    rows = np.concatenate([np.ascontiguousarray(each).view(np.uint8) for each in flat], 1)
    return np.frombuffer(b"".join(hashlib.sha256(row.tobytes()).digest()[:8] for row in rows), "u8")


class _Reader:
    """Reads every split through one set of columns."""

    def __init__(self, settings: TableSettings, known: TableSchema | None, scratch: Path) -> None:
        self._settings, self._scratch, self._numbers = settings, scratch, itertools.count()
        self._tensors = dict(known.tensors if known else settings.columns)
        self._special: dict[str, str] = {}
        allows_missing = settings.missing == "nan"
        self.columns = {name: known.reader(name, allows_missing) for name in known.columns} if known else {}

    def survey(self, files: dict[str, list[Source]]) -> None:
        """Reads as far as it takes to see what each column holds. Any other kind of cell is then refused."""
        for block, _ in (each for split in files for file in files[split] for each in self._blocks(split, file)):
            for name, column in self.columns.items():
                if not column.holds:
                    column.guess(block[name])
            if all(column.holds for column in self.columns.values()):
                return

    def read(self, split: str, files: list[Source]) -> list[tuple[Path, int]]:
        stored = []
        for file in files:
            for block, where in self._blocks(split, file):
                arrays = [column.read(block[name], where) for name, column in self.columns.items()]
                np.savez(path := self._scratch / f"block-{next(self._numbers)}.npz", *arrays)
                stored.append((path, len(arrays[0])))
            self._require_one_decimal_mark()
        if not stored:
            raise SettingError(split, f"has no rows: {files[0]} is empty. Name a file with some.")
        return stored

    def schema(self, files: dict[str, list[Source]]) -> TableSchema:
        joins = [each for each in self._tensors.values() if isinstance(each, list)]
        with_floats = {name for each in joins if any(self.columns[name].has_floats for name in each) for name in each}
        columns: dict[str, dict[str, Any]] = {}
        for name, column in self.columns.items():
            columns[name] = {"dtype": column.dtype(name in with_floats), "shape": list(column.shape or ())}
            if column.holds == "times":
                columns[name]["holds"] = column.holds
            if column.is_label and not any(find_column(each, [name]) for each in self._settings.categories):
                columns[name]["categories"] = self._classes(column, list(itertools.chain(*files.values())))
            elif column.holds == "names":
                columns[name]["categories"] = column.categories()
        return TableSchema(
            self._tensors, columns, self._special.get("label_column"), self._special.get("weight_column")
        )

    def _classes(self, column: Column, files: list[Source]) -> list[str]:
        require_single_labels(column.places, "the column in data.categories")
        names = column.categories()
        if format_of(files[0]) == "parquet":
            declared = declared_classes(pq.read_schema(files[0].fetch(self._scratch)), column.name)
            if declared and set(names) <= set(map(str, range(-1, len(declared)))):
                return list(map(str, range(len(declared))))
        return names if minus_one_is_a_class(names, column.name) else [name for name in names if name != NO_LABEL]

    def _require_one_decimal_mark(self) -> None:
        """In a file with decimal commas, 1.234 may be a thousand times what it seems."""
        marks: dict[str, tuple[str, str]] = {}
        for column in self.columns.values():
            marks |= column.marks
            column.marks = {}
        if len(marks) > 1:
            place, point = marks["point"]
            raise InputError(
                f"{place}: the point in {point!r} may mark thousands, since {marks['comma'][1]!r} has a "
                "decimal comma. Save the file without thousands separators, and with one kind of decimal mark."
            )

    def _blocks(self, split: str, file: Source) -> Iterator[tuple[dict[str, list[Any]], Where]]:
        if (kind := format_of(file)) == "text":
            suffixes = ", ".join(each.suffixes[0] for each in FORMATS.values())
            raise SettingError(split, f"includes {file}. A table's name ends in one of {suffixes}.")
        segment = Segment(file, kind, self._settings.encoding)
        found: dict[str, str] = {}

        def choose(present: Sequence[str], _: Sequence[str]) -> list[str]:
            if not self.columns:
                self._plan(present)
            found.update({name: _column(name, present, str(file)) for name in self.columns})
            return list(dict.fromkeys(found.values()))

        def reject(number: int, problem: str) -> None:
            raise InputError(f"{segment.where(number)}: {problem}. Mend or remove it.")

        records = read_records(segment, choose, reject)
        while block := list(itertools.islice(records, _BLOCK_ROWS)):
            values = {name: [row.get(found[name]) for _, row in block] for name in self.columns}
            yield values, lambda index: segment.where(block[index][0])

    def _plan(self, present: Sequence[str]) -> None:
        settings = self._settings
        self._tensors = self._tensors or {name: name for name in present}
        for key in ("label_column", "weight_column"):
            if given := getattr(settings, key):
                own = next(
                    (
                        name
                        for name, each in self._tensors.items()
                        if isinstance(each, str) and find_column(given, [each])
                    ),
                    None,
                )
                self._special[key] = own or given
                self._tensors.setdefault(self._special[key], given)
        names = [name for each in self._tensors.values() for name in ([each] if isinstance(each, str) else each)]
        label = self._tensors.get(self._special.get("label_column", ""))
        named = {label}
        for category in settings.categories:
            if (name := find_column(category, list(dict.fromkeys(names)))) is None:
                raise SettingError("categories", f"has {category!r}, which is not read. {suggestion(category, names)}")
            named.add(name)
        for name in names:
            self.columns[name] = Column(name, "names" if name in named else None, settings.missing == "nan")
            self.columns[name].is_label = name == label


def _column(name: str, present: Sequence[str], file: str) -> str:
    if (found := find_column(name, present)) is None:
        raise InputError(f"{file} has no column {name!r}. {suggestion(name, present)}")
    return found
