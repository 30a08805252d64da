"""Prepares a table: reads it into scratch files, and writes those to shards once every column's type is known."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from raytrain.config.data import TableSettings
from raytrain.config.section import SettingError
from raytrain.data.arrays import Array, Columns, row_count, select_rows
from raytrain.data.files.records.formats import data_files
from raytrain.data.files.sources import Files
from raytrain.data.holding_out import hold_out_at_random
from raytrain.data.labels import is_labelled, note_look_alikes, note_multi_label, note_unlabelled
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.schema import Schema
from raytrain.data.prepared.staging import Staging
from raytrain.data.tables.reader import TableReader
from raytrain.data.tables.schema import TableSchema
from raytrain.data.tables.statistics import Statistics, require_features


def prepare_table(settings: TableSettings, sources: Files, staging: Staging, schema: Schema | None) -> Dataset:
    """With a `schema`, the rows take its types and categories."""
    known = schema if isinstance(schema, TableSchema) else None
    files = data_files(sources, staging.note)
    reader = TableReader(settings, known, staging.scratch)
    reader.survey(files)
    counts = {split: reader.read(split, found) for split, found in files.items()}
    table = reader.schema(files)
    for name, column in reader.columns.items():
        note_look_alikes(name, column.codes, staging.note)
    statistics = None
    if settings.for_built_in_task and not known:
        require_features(table, settings, sum(counts.values()))
        statistics = Statistics(table)
    vectors = []

    for split, count in counts.items():
        held = np.zeros(count, bool)
        if split == "train" and not known and settings.held_out(count):
            digests = np.concatenate([_digests(tensors, table) for tensors in _labelled(reader, split, table)])
            held = hold_out_at_random(digests, settings, staging.note)
        kept = 0
        for tensors in _labelled(reader, split, table):
            is_held = held[kept : kept + row_count(tensors)]
            kept += len(is_held)
            rows = select_rows(tensors, ~is_held)
            staging.add(split, rows)
            staging.add("valid", select_rows(tensors, is_held))
            if split == "train" and statistics:
                statistics.add(rows)
            if split == "train" and table.multi_label and not known:
                vectors.append(rows[str(table.label)])
        if not kept:
            raise SettingError(split, "has no rows with a label: -1 marks them all. Name a file with some.")
        note_unlabelled(count - kept, "rows", split, staging.note)
    if statistics:
        table = replace(table, statistics=statistics.result())
    if table.multi_label and vectors:
        note_multi_label(np.concatenate(vectors), staging.note)
        table = replace(table, multi_label=replace(table.multi_label, rows=sum(map(len, vectors))))
    return staging.finish(table)


def _labelled(reader: TableReader, split: str, table: TableSchema) -> Iterator[Columns]:
    """Yields a split's tensors block by block, without the rows whose label is -1."""
    for block in reader.blocks(split):
        tensors = table.joined(block)
        yield select_rows(tensors, is_labelled(tensors[table.label])) if table.label else tensors


def _digests(tensors: Columns, table: TableSchema) -> Array:
    """A hash of each row's inputs, or of all of it if the table has only a label and a weight."""
    inputs = [tensors[name] for name in table.inputs]
    parts = []
    for tensor in inputs or tensors.values():
        tensor = tensor + tensor.dtype.type(0)  # This makes -0.0 equal to 0.0.
        flat = tensor.reshape(len(tensor), math.prod(tensor.shape[1:]))
        parts.append(np.ascontiguousarray(flat).view(np.uint8))
    return np.frombuffer(b"".join(hashlib.sha256(row.tobytes()).digest()[:8] for row in np.concatenate(parts, 1)), "u8")
