"""Reads a table's blocks into scratch files, and writes them to shards once the type of every column is known."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from raytrain.config.data import TableSettings
from raytrain.config.formats import FORMATS
from raytrain.config.section import SettingError, suggestion
from raytrain.data.dataset import Dataset
from raytrain.data.look_alikes import note_look_alikes
from raytrain.data.records.formats import data_files, find_column, format_of, read_records
from raytrain.data.records.segment import Segment
from raytrain.data.schema import Schema
from raytrain.data.shuffle import held_out_rows
from raytrain.data.sources import Source
from raytrain.data.staging import Staging
from raytrain.data.tables.cells import as_name, has_decimal_comma, may_have_thousands_point
from raytrain.data.tables.columns import Column
from raytrain.data.tables.schema import TableSchema
from raytrain.errors import InputError

_BLOCK_ROWS = 4096


def prepare_table(
    settings: TableSettings, sources: dict[str, list[Source]], staging: Staging, schema: Schema | None
) -> Dataset:
    """With a `schema`, the rows take its types and categories."""
    reader = _Reader(settings, schema if isinstance(schema, TableSchema) else None, staging.scratch)
    blocks = {split: reader.read(split, data_files(files, split, staging.note)) for split, files in sources.items()}
    table = schema if isinstance(schema, TableSchema) else reader.schema()
    for column in reader.columns.values():
        note_look_alikes(column.name, column.codes, staging.note)
    final_codes = {
        name: np.argsort([column.codes[category] for category in column.categories()])
        for name, column in reader.columns.items()
        if column.is_named
    }
    counts: dict[str, dict[str, int]] = {}
    for split, stored in blocks.items():
        total = sum(rows for _, rows in stored)
        held = held_out_rows(total, settings.held_out(total) if split == "train" and schema is None else 0)
        if held.any():
            staging.note(f"data.valid is unset, so {held.sum():,} of {total:,} rows are held out to validate.")
        for path, rows in stored:
            with np.load(path) as block:
                columns = dict(zip(reader.columns, block.values(), strict=True))
            tensors = table.joined(
                {name: final_codes[name][each] if name in final_codes else each for name, each in columns.items()}
            )
            for name, chosen in ((split, ~held[:rows]), ("valid", held[:rows])):
                if chosen.any():
                    staging.writer(name).add({key: tensor[chosen] for key, tensor in tensors.items()})
                    counts.setdefault(name, {"examples": 0})["examples"] += int(chosen.sum())
            held = held[rows:]
    return staging.finish(table, counts)


class _Reader:
    def __init__(self, settings: TableSettings, known: TableSchema | None, scratch: Path) -> None:
        self._settings, self._scratch, self._blocks = settings, scratch, itertools.count()
        self._tensors = dict(known.tensors if known else settings.columns)
        self._special: dict[str, str] = {}
        allows_missing = settings.missing == "nan"
        self.columns = {name: known.reader(name, allows_missing) for name in known.columns} if known else {}

    def read(self, split: str, files: list[Source]) -> list[tuple[Path, int]]:
        if not (blocks := [block for file in files for block in self._read_file(split, file)]):
            raise SettingError(split, f"has no rows: {files[0]} is empty. Name a file with some.")
        return blocks

    def schema(self) -> TableSchema:
        columns = {
            name: {
                "dtype": column.dtype,
                "shape": list(column.shape or ()),
                **({"categories": column.categories()} if column.is_named else {}),
            }
            for name, column in self.columns.items()
        }
        return TableSchema(
            self._tensors, columns, self._special.get("label_column"), self._special.get("weight_column")
        )

    def _read_file(self, split: str, file: Source) -> Iterator[tuple[Path, int]]:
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

        records, marks = read_records(segment, choose, reject), _DecimalMarks(segment)
        while block := list(itertools.islice(records, _BLOCK_ROWS)):
            path = self._store(segment, block, found)
            marks.check(block, [found[name] for name, column in self.columns.items() if not column.is_named])
            yield path, len(block)

    def _store(self, segment: Segment, block: list[tuple[int, dict[str, Any]]], found: dict[str, str]) -> Path:
        label = self._tensors.get(self._special.get("label_column", ""))
        for number, row in block if isinstance(label, str) else ():
            if not as_name(row.get(found[str(label)])):
                raise InputError(f"{segment.where(number)}: {label} has no class. Fill it in, or remove the row.")
        arrays = [
            column.read([row.get(found[name]) for _, row in block], lambda index: segment.where(block[index][0]))
            for name, column in self.columns.items()
        ]
        np.savez(path := self._scratch / f"block-{next(self._blocks)}.npz", *arrays)
        return path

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
        named = {self._tensors.get(self._special.get("label_column", ""))} if settings.label_column else set()
        for category in settings.categories:
            if (name := find_column(category, list(dict.fromkeys(names)))) is None:
                raise SettingError("categories", f"has {category!r}, which is not read. {suggestion(category, names)}")
            named.add(name)
        self.columns = {name: Column(name, name in named or None, settings.missing == "nan") for name in names}


class _DecimalMarks:
    """In a file with decimal commas, 1.234 may be a thousand times what it seems."""

    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self._comma: str | None = None
        self._point: tuple[int, str] | None = None

    def check(self, block: list[tuple[int, dict[str, Any]]], columns: list[str]) -> None:
        texts = [
            (number, value)
            for number, row in block
            for name in columns
            # Few cells pass this, and it is far quicker than the two checks below.
            if isinstance(value := row.get(name), str) and ("," in value or value.rstrip()[-4:-3] == ".")
        ]
        self._comma = self._comma or next((text for _, text in texts if has_decimal_comma(text)), None)
        self._point = self._point or next((each for each in texts if may_have_thousands_point(each[1])), None)
        if self._comma and self._point:
            number, text = self._point
            raise InputError(
                f"{self._segment.where(number)}: the point in {text!r} may mark thousands, since {self._comma!r} has a "
                "decimal comma. Save the file without thousands separators, and with one kind of decimal mark."
            )


def _column(name: str, present: Sequence[str], file: str) -> str:
    if (found := find_column(name, present)) is None:
        raise InputError(f"{file} has no column {name!r}. {suggestion(name, present)}")
    return found
