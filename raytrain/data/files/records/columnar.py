"""Reads records from the formats that store columns: Parquet, Arrow and `.npz`."""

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
    with segment.path() as path, reporting_damage(segment), pq.ParquetFile(path, buffer_size=1 << 20) as file:
        names = _chosen(file.schema_arrow, choose)
        groups = range(segment.start, file.num_row_groups if segment.stop is None else segment.stop)
        rows_before = sum(file.metadata.row_group(index).num_rows for index in range(segment.start))
        metadata = map(file.metadata.row_group, groups)
        row_bytes = max((group.total_byte_size // max(1, group.num_rows) for group in metadata), default=0)
        batch_size = min(_ROWS_AT_ONCE, 1 + _BYTES_AT_ONCE // max(1, row_bytes))
        yield from records_in(file.iter_batches(batch_size, list(groups), names, use_threads=False), rows_before)


def read_arrow(segment: Segment, choose: Choose, reject: Reject) -> Iterator[Record]:
    """Reads both IPC formats: Hugging Face's `datasets` saves the stream format, and Feather the file format."""
    with segment.path() as path, reporting_damage(segment), pa.memory_map(str(path)) as content:
        if content.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(content)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = pa.ipc.open_stream(content)
            batches = reader
        names = _chosen(reader.schema, choose)
        slices = (
            batch.select(names).slice(start, _ROWS_AT_ONCE)
            for batch in batches
            for start in range(0, len(batch), _ROWS_AT_ONCE)
        )
        yield from records_in(slices)


def read_npz(segment: Segment, choose: Choose, reject: Reject) -> Iterator[Record]:
    with segment.path() as path, reporting_damage(segment), path.open("rb") as stream:
        archive = np.lib.npyio.NpzFile(stream, allow_pickle=False)
        arrays = {name: read_array(archive, name, str(segment.file)) for name in choose(archive.files, [])}
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = ", ".join(f"{name} {len(array):,}" for name, array in arrays.items())
        raise InputError(f"The arrays of {segment.file} differ in length: {lengths}. Choose some with data.columns.")
    columns = [array.tolist() if array.ndim == 1 else array for array in arrays.values()]
    for number, values in enumerate(zip(*columns, strict=True), 1):
        yield number, dict(zip(arrays, values, strict=True))


@contextlib.contextmanager
def reporting_damage(segment: Segment) -> Iterator[None]:
    """Turns a library's failure to read the segment into an error that names the file."""
    try:
        yield
    except MemoryError:
        raise InputError(f"{segment.file} has rows that do not fit in memory. Save it with smaller ones.") from None
    except (pa.ArrowException, OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        reason = str(error).partition("\n")[0].rstrip(". ")
        raise InputError(
            f"Cannot read {segment.file} as {segment.format}: {reason}. Download or save it again."
        ) from None


def records_in(batches: Iterable[Any], rows_before: int = 0) -> Iterator[Record]:
    """The numbered rows of Arrow record batches."""
    return enumerate((row for batch in batches for row in batch.to_pylist()), rows_before + 1)


def _chosen(schema: Any, choose: Choose) -> list[str]:
    """The columns of an Arrow schema that `choose` wants."""
    # pandas saves its row numbers as columns.
    types = {field.name: field.type for field in schema if not field.name.startswith("__index_level_")}
    return list(choose(list(types), [name for name, arrow_type in types.items() if _is_text(arrow_type)]))


def _is_text(arrow_type: Any) -> bool:
    if pa.types.is_dictionary(arrow_type):
        arrow_type = arrow_type.value_type
    return "string" in str(arrow_type).partition("<")[0]
