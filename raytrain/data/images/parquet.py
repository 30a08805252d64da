"""Parquet as Hugging Face publishes it: a column of encoded images, and one of labels."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raytrain.data.files.sources import Source
from raytrain.data.images.examples import LABEL_COLUMNS, Example, Reading, as_label, choose_column, known_columns
from raytrain.data.labels import declared_classes
from raytrain.errors import InputError


def read_parquet(file: Source, reading: Reading) -> Iterator[Example]:
    settings = reading.settings
    with pq.ParquetFile(file.fetch(reading.scratch)) as table:
        schema = table.schema_arrow
        encoded = [field.name for field in schema if _holds_bytes(field.type)]
        image = choose_column(schema.names, encoded, "image_column", settings.image_column, str(file))
        others = [name for name in schema.names if name != image]
        candidates = known_columns(others, LABEL_COLUMNS) or others
        label = choose_column(schema.names, candidates, "label_column", settings.label_column, str(file))
        classes = declared_classes(schema, label)
        rows = (row for batch in table.iter_batches(256, columns=[image, label]) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            name = f"{file}, row {number}"
            content = row[image].get("bytes") if isinstance(row[image], dict) else row[image]
            if not isinstance(content, bytes):
                raise InputError(
                    f"{name} has no image bytes in the column {image}. Export it with the images embedded."
                )
            yield Example(name, content, as_label(row[label], name), classes)


def _holds_bytes(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))
