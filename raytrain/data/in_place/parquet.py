"""Parquet, as the `datasets` library writes it and reads it. A piece is a row group, and is cached as Arrow."""

import contextlib
import functools
import hashlib
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raytrain.data.files.records.columnar import records_in
from raytrain.data.files.sources import Source
from raytrain.data.files.streams import Ranges
from raytrain.data.images.examples import IMAGE_COLUMNS, known_columns
from raytrain.data.images.parquet import holds_bytes
from raytrain.data.images.pixels import SUFFIXES
from raytrain.data.in_place.samples import DamagedSample, EncodedImage, Extent, Fields, Piece, Row, StoredSample
from raytrain.errors import InputError
from raytrain.storage.location import Location

MAX_GROUP_BYTES = 4 << 30
_MAGIC = b"PAR1"
_ROWS_AT_ONCE = 256
_IMAGE = {"_type": "Image"}


class RowGroup:
    """This gives the samples of one row group."""

    def __init__(self, table: Any, extent: Extent, image_column: str | None) -> None:
        self._table = table
        self._first = extent.first
        self._features = _image_features(table.schema, image_column)

    @classmethod
    def mapped(cls, path: Path, extent: Extent, image_column: str | None) -> "RowGroup":
        """Maps what `copy_piece` has written. The map outlives the file."""
        with pa.memory_map(str(path)) as file:
            return cls(pa.ipc.open_stream(file.read_buffer()).read_all(), extent, image_column)

    def __getitem__(self, offset: int) -> StoredSample:
        return self._stored(offset, self._table.slice(offset, 1).to_pylist()[0])

    def __iter__(self) -> Iterator[StoredSample]:
        return (self._stored(number - 1, row) for number, row in records_in(self._table.to_batches(_ROWS_AT_ONCE)))

    def _stored(self, offset: int, row: Fields) -> StoredSample:
        decode = functools.partial(_marked, row, self._features)
        return StoredSample(f"row {self._first + offset + 1}", Row(offset), row, decode)


class _Footer:
    """A file's footer says where its row groups are, and what their bytes mean."""

    def __init__(self, shard: Location, start: int, stop: int) -> None:
        self.start = start
        self._content = shard.read_range(start, stop)
        self._sha256 = hashlib.sha256(self._content)

    @functools.cached_property
    def metadata(self) -> Any:
        return pq.read_metadata(io.BytesIO(_MAGIC + self._content))

    def digest(self, row_group: bytes) -> bytes:
        digest = self._sha256.copy()
        digest.update(row_group)
        return digest.digest()

    def table(self, row_group: bytes, extent: Extent) -> Any:
        window = Ranges(lambda start, stop: row_group[start - extent.start : stop - extent.start], extent.end)
        with pq.ParquetFile(window, metadata=self.metadata, pre_buffer=False) as file:
            return file.read_row_group(extent.group, use_threads=False)


_recent_footer = functools.lru_cache(maxsize=16)(_Footer)


def scan(file: Source, image_column: str | None) -> Iterator[StoredSample | Extent]:
    """Yields a file's samples, and after those of each row group its extent."""
    with _reporting_damage(file.location):
        footer = _footer_of(file)
        first = 0
        for number in range(footer.metadata.num_row_groups):
            group = footer.metadata.row_group(number)
            if group.num_rows:
                start, stop = _byte_range(group, file)
                content = file.location.read_range(start, stop)
                extent = Extent(start, stop, footer.digest(content), number, first, footer.start, file.size)
                yield from RowGroup(footer.table(content, extent), extent, image_column)
                yield extent
            first += group.num_rows


def schema_of(file: Source) -> Any:
    with _reporting_damage(file.location):
        return _footer_of(file).metadata.schema.to_arrow_schema()


def copy_piece(piece: Piece, path: Path) -> None:
    """Writes a checked row group as an Arrow stream, followed by that stream's checksum."""
    extent = piece.extent
    footer = _recent_footer(piece.shard, extent.footer, extent.end)
    content = piece.shard.read_range(extent.start, extent.stop)
    if footer.digest(content) != extent.sha256:  # The footer may also be that of an earlier file of this name.
        _recent_footer.cache_clear()
        footer = _recent_footer(piece.shard, extent.footer, extent.end)
        if footer.digest(content) != extent.sha256:
            raise piece.changed()
    table = footer.table(content, extent)
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)
    checksum = _checksum(path, path.stat().st_size)
    with path.open("ab") as file:
        file.write(checksum)


def is_sound(path: Path) -> bool:
    return _is_sound(path, path.stat().st_mtime_ns)


@functools.lru_cache(maxsize=1 << 14)
def _is_sound(path: Path, _written: int) -> bool:
    length = max(0, path.stat().st_size - 4)
    with path.open("rb") as file:
        file.seek(length)
        return file.read() == _checksum(path, length)


def _checksum(path: Path, length: int) -> bytes:
    with pa.memory_map(str(path)) as file:
        return zlib.crc32(file.read_buffer(length)).to_bytes(4)


def _footer_of(file: Source) -> _Footer:
    tail = file.location.read_range(file.size - 8, file.size) if file.size >= 12 else b""
    start = file.size - 8 - int.from_bytes(tail[:4], "little")
    if tail[4:] != _MAGIC or start < 0:
        raise ValueError("it does not end as Parquet does")
    return _Footer(file.location, start, file.size)


def _byte_range(group: Any, file: Source) -> tuple[int, int]:
    if group.total_byte_size > MAX_GROUP_BYTES:
        raise InputError(f"{file} has a row group of over {MAX_GROUP_BYTES >> 30} GiB. Save it with smaller ones.")
    columns = [group.column(index) for index in range(group.num_columns)]
    starts = [column.dictionary_page_offset or column.data_page_offset for column in columns]
    return min(starts), max(start + column.total_compressed_size for start, column in zip(starts, columns, strict=True))


@contextlib.contextmanager
def _reporting_damage(shard: Location) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError) as error:
        reason = str(error).partition("\n")[0].rstrip(". ")
        raise InputError(f"Cannot read {shard} as Parquet: {reason}. Save or copy it again, or leave it out.") from None


def _image_features(schema: Any, image_column: str | None) -> dict[str, Any]:
    """Hugging Face's description of the columns with images. Bytes under a name for images are taken for one too."""
    stated = (schema.metadata or {}).get(b"huggingface", b"{}")
    features = json.loads(stated).get("info", {}).get("features") or {}
    found = {name: feature for name, feature in features.items() if '"Image"' in json.dumps(feature)}
    names = [field.name for field in schema if holds_bytes(field.type)]
    wanted = (image_column or "").lower().split(";")
    plain = [name for name in names if name.lower() in wanted or f".{name}" in SUFFIXES]
    usual = [name for name in known_columns(names, IMAGE_COLUMNS) if name.lower().startswith("im")]
    return {**dict.fromkeys(plain + usual, _IMAGE), **found}


def _marked(value: Any, feature: Any) -> Any:
    """Marks the images in a value, which nests as its feature does."""
    if value is None or not feature:
        return value
    if isinstance(feature, list):
        feature = {"_type": "List", "feature": feature[0]}
    if feature.get("_type") == "Image":
        content = value.get("bytes") if isinstance(value, dict) else value
        if not isinstance(content, bytes):
            raise DamagedSample("has only the path of its image. Export the data with the images embedded")
        return EncodedImage(content)
    if isinstance(value, list):
        return [_marked(item, feature.get("feature")) for item in value]
    if isinstance(value, dict) and "_type" not in feature:
        return {key: _marked(item, feature.get(key)) for key, item in value.items()}
    return value
