"""Writes predictions to a file as they come."""

import csv
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raytrain.storage.records import finite

Rows = Iterable[dict[str, Any]]

_ROW_GROUP_BYTES = 1 << 22
_ROWS_AT_ONCE = 256
_TYPES = {
    "file": pa.string(),
    "row": pa.int64(),
    "error": pa.string(),
    "probabilities": pa.map_(pa.string(), pa.float64()),
    "classes": pa.list_(pa.string()),
}


def write_predictions(rows: Iterator[dict[str, Any]], path: Path, format: str, leading: list[str]) -> None:
    """Every row gets the `leading` columns, those of the first result, and `error`."""
    first = []
    for row in rows:
        first.append(row)
        if "error" not in row:
            break
    columns = [name for name in dict.fromkeys([*leading, *(first[-1] if first else ())]) if name != "error"]
    example = first[-1] if first else {}
    WRITERS[format](itertools.chain(first, rows), path, {name: example.get(name) for name in [*columns, "error"]})


def _write_csv(rows: Rows, path: Path, example: dict[str, Any]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(example)
        for row in rows:
            cells = map(row.get, example)
            writer.writerow([_json(cell) if isinstance(cell, list | dict) else cell for cell in cells])


def _write_json_lines(rows: Rows, path: Path, example: dict[str, Any]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for row in rows:
            print(_json({name: row.get(name) for name in example}), file=file)


def _write_parquet(rows: Rows, path: Path, example: dict[str, Any]) -> None:
    schema = pa.schema({name: _type_of(name, value) for name, value in example.items()})
    texts = [field.name for field in schema if field.type == pa.string()]
    rows = iter(rows)
    with pq.ParquetWriter(path, schema) as writer:
        group: list[Any] = []
        while block := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            block = [row | {name: str(row[name]) for name in texts if row.get(name) is not None} for row in block]
            group.append(pa.RecordBatch.from_pylist(block, schema))
            if sum(batch.nbytes for batch in group) > _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group = []
        writer.write_table(pa.Table.from_batches(group, schema))


def _type_of(name: str, value: Any) -> Any:
    if name in _TYPES and not (isinstance(value, list) and value and not isinstance(value[0], str)):
        return _TYPES[name]
    return pa.string() if value is None else pa.array([value]).type


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=str)
    except ValueError:
        return _json(finite(value))


WRITERS: dict[str, Callable[[Rows, Path, dict[str, Any]], None]] = {
    "csv": _write_csv,
    "jsonl": _write_json_lines,
    "parquet": _write_parquet,
}
