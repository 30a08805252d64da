"""Reads Parquet as Hugging Face publishes it: a column of encoded images, and one of labels."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raytrain.data.files.records.columnar import records_in
from raytrain.data.files.sources import Source
from raytrain.data.images.examples import Example, ReadContext, as_label, choose_column, label_candidates
from raytrain.data.labels import declared_classes
from raytrain.errors import InputError


def read_parquet(file: Source, context: ReadContext) -> Iterator[Example]:
    settings = context.settings
    with pq.ParquetFile(file.fetch(context.scratch)) as table:
        schema = table.schema_arrow
        encoded = [field.name for field in schema if holds_bytes(field.type)]
        image = choose_column(schema.names, encoded, "image", settings.image_column, str(file))
        candidates = label_candidates(schema.names, image)
        label = choose_column(schema.names, candidates, "label", settings.label_column, str(file))
        classes = declared_classes(schema, label)
        for number, row in records_in(table.iter_batches(256, columns=[image, label])):
            name = f"{file}, row {number}"
            content = row[image].get("bytes") if isinstance(row[image], dict) else row[image]
            if not isinstance(content, bytes):
                raise InputError(
                    f"{name} has no image bytes in the column {image}. Export it with the images embedded."
                )
            yield Example(name, content, as_label(row[label], name), classes)


def holds_bytes(arrow_type: Any) -> bool:
    if pa.types.is_struct(arrow_type):
        return bool(arrow_type.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(arrow_type) or pa.types.is_large_binary(arrow_type))
