"""Parquet, Arrow and `.npz`."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raytrain.data.files.npz_arrays import read_array
from raytrain.data.files.records.segment import Choose, Record, Reject, Segment
from raytrain.errors import InputError

_ROWS_AT_ONCE = 256
_BYTES_AT_ONCE = 1 << 26


def read_parquet(segment: Segment, choose: Choose, reject: Reject) -> Iterator[Record]:
    with segment.path() as path, explaining_damage(segment), pq.ParquetFile(path, buffer_size=1 << 20) as file:
        names = _chosen(file.schema_arrow, choose)
        groups = range(segment.start, file.num_row_groups if segment.stop is None else segment.stop)
        before = sum(file.metadata.row_group(index).num_rows for index in range(segment.start))
        sizes = (file.metadata.row_group(index) for index in groups)
        row_bytes = max((group.total_byte_size // max(1, group.num_rows) for group in sizes), default=0)
        rows = min(_ROWS_AT_ONCE, 1 + _BYTES_AT_ONCE // max(1, row_bytes))
        yield from _records(file.iter_batches(rows, list(groups), names, use_threads=False), before)


def read_arrow(segment: Segment, choose: Choose, reject: Reject) -> Iterator[Record]:
    """Hugging Face's `datasets` saves the stream format, and Feather the file format."""
    with segment.path() as path, explaining_damage(segment), pa.memory_map(str(path)) as content:
        is_file = content.read_at(6, 0) == b"ARROW1"
        reader = pa.ipc.open_file(content) if is_file else pa.ipc.open_stream(content)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        names = _chosen(reader.schema, choose)
        slices = (
            batch.select(names).slice(start, _ROWS_AT_ONCE)
            for batch in batches
            for start in range(0, len(batch), _ROWS_AT_ONCE)
        )
        yield from _records(slices, 0)


def read_npz(segment: Segment, choose: Choose, reject: Reject) -> Iterator[Record]:
    with segment.path() as path, explaining_damage(segment), path.open("rb") as stream:
        archive = np.lib.npyio.NpzFile(stream, allow_pickle=False)
        arrays = {name: read_array(archive, name, str(segment.file)) for name in choose(archive.files, [])}
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = ", ".join(f"{name} {len(array):,}" for name, array in arrays.items())
        raise InputError(f"The arrays of {segment.file} differ in length: {lengths}. Choose some with data.columns.")
    columns = [array.tolist() if array.ndim == 1 else array for array in arrays.values()]
    for number, values in enumerate(zip(*columns, strict=True), 1):
        yield number, dict(zip(arrays, values, strict=True))


@contextlib.contextmanager
def explaining_damage(segment: Segment) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise InputError(f"{segment.file} has rows that do not fit in memory. Save it with smaller ones.") from None
    except (pa.ArrowException, OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        reason = str(error).partition("\n")[0].rstrip(". ")
        raise InputError(
            f"Cannot read {segment.file} as {segment.format}: {reason}. Download or save it again."
        ) from None


def _chosen(schema: Any, choose: Choose) -> list[str]:
    fields = [field for field in schema if not field.name.startswith("__index_level_")]  # pandas' row numbers.
    kinds = {
        field.name: getattr(field.type, "value_type", None) if pa.types.is_dictionary(field.type) else field.type
        for field in fields
    }
    return list(choose(list(kinds), [name for name, kind in kinds.items() if "string" in str(kind).partition("<")[0]]))


def _records(batches: Iterable[Any], before: int) -> Iterator[Record]:
    return enumerate((row for batch in batches for row in batch.to_pylist()), before + 1)
