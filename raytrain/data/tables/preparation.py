"""Prepares a table: reads it into scratch files, and writes those to shards once every column's type is known."""

import hashlib
import math
from collections.abc import Iterator

import numpy as np

from raytrain.config.data import TableSettings
from raytrain.config.section import SettingError
from raytrain.data.arrays import Array, Columns, row_count, select_rows
from raytrain.data.files.records.formats import data_files
from raytrain.data.files.sources import Files
from raytrain.data.holding_out import hold_out_at_random
from raytrain.data.labels import note_look_alikes, note_unlabelled
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.schema import Schema
from raytrain.data.prepared.staging import Staging
from raytrain.data.tables.reader import TableReader
from raytrain.data.tables.schema import TableSchema


def prepare_table(settings: TableSettings, sources: Files, staging: Staging, schema: Schema | None) -> Dataset:
    """With a `schema`, the rows take its types and categories."""
    known = schema if isinstance(schema, TableSchema) else None
    files = data_files(sources, staging.note)
    reader = TableReader(settings, known, staging.scratch)
    reader.survey(files)
    counts = {split: reader.read(split, found) for split, found in files.items()}
    table = known or reader.schema(files)
    for name, column in reader.columns.items():
        note_look_alikes(name, column.codes, staging.note)

    for split, count in counts.items():
        held = np.zeros(count, bool)
        if split == "train" and not known and settings.held_out(count):
            digests = np.concatenate([_digests(tensors, table) for tensors in _labelled(reader, split, table)])
            held = hold_out_at_random(digests, settings, staging.note)
        kept = 0
        for tensors in _labelled(reader, split, table):
            is_held = held[kept : kept + row_count(tensors)]
            kept += len(is_held)
            staging.add(split, select_rows(tensors, ~is_held))
            staging.add("valid", select_rows(tensors, is_held))
        if not kept:
            raise SettingError(split, "has no rows with a label: -1 marks them all. Name a file with some.")
        note_unlabelled(count - kept, "rows", split, staging.note)
    return staging.finish(table)


def _labelled(reader: TableReader, split: str, table: TableSchema) -> Iterator[Columns]:
    """Yields a split's tensors block by block, without the rows whose label is -1."""
    for block in reader.blocks(split):
        tensors = table.joined(block)
        yield select_rows(tensors, tensors[table.label] >= 0) if table.label else tensors


def _digests(tensors: Columns, table: TableSchema) -> Array:
    """A hash of each row's inputs, or of all of it if the table has only a label and a weight."""
    inputs = [tensor for name, tensor in tensors.items() if name not in (table.label, table.weight)]
    parts = []
    for tensor in inputs or tensors.values():
        tensor = tensor + tensor.dtype.type(0)  # This makes -0.0 equal to 0.0.
        flat = tensor.reshape(len(tensor), math.prod(tensor.shape[1:]))
        parts.append(np.ascontiguousarray(flat).view(np.uint8))
    return np.frombuffer(b"".join(hashlib.sha256(row.tobytes()).digest()[:8] for row in np.concatenate(parts, 1)), "u8")
