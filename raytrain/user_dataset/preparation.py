"""Writes the index of a user's Dataset: each sample's number, and its class and weight where they are needed."""

from dataclasses import replace
from typing import Any

import numpy as np

from raytrain.config.data import CustomDataSettings
from raytrain.data.arrays import Array, Columns, select_rows
from raytrain.data.files.sources import Files
from raytrain.data.holding_out import hold_out_at_random
from raytrain.data.labels import class_counts, note_multi_label
from raytrain.data.notes import Note
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.schema import Schema
from raytrain.data.prepared.staging import Staging
from raytrain.rng import CPU, generators_restored, reseed
from raytrain.user_code.importer import user_code_errors
from raytrain.user_dataset.datasets import class_names, collate_of, is_stream, make_dataset, origins
from raytrain.user_dataset.labels import LabelCoding, find_coding
from raytrain.user_dataset.samples import Key, all_fields, inputs_and_labels, tensor_fields
from raytrain.user_dataset.schema import DatasetSchema
from raytrain.user_dataset.stream_survey import StreamSurvey
from raytrain.user_dataset.survey import Survey, attribute


def prepare_index(settings: CustomDataSettings, sources: Files, staging: Staging, schema: Schema | None) -> Dataset:
    """With a `schema`, only the splits of `sources` are indexed, and no sample is read."""
    origin_of = origins(settings)
    splits = list(sources) if schema else [split for split, origin in origin_of.items() if origin == split]
    with generators_restored(), user_code_errors(settings.kind):
        datasets = {split: make_dataset(settings, split) for split in splits}
        streams = {split: StreamSurvey(settings, split) for split in splits if is_stream(datasets[split])}
        datasets = {split: dataset for split, dataset in datasets.items() if split not in streams}
        rows: dict[str, Columns] = {split: {"index": np.arange(len(dataset))} for split, dataset in datasets.items()}
        if schema is None and "train" in streams:
            schema = _describe_stream(settings, streams["train"], staging.note)
        elif schema is None:
            schema = _index_training(settings, datasets, rows, staging.note)
    staging.streams = {split: survey.facts for split, survey in streams.items()}
    for split, columns in rows.items():
        staging.add(split, columns)
    return staging.finish(schema)


def _index_training(
    settings: CustomDataSettings, datasets: dict[str, Any], rows: dict[str, Columns], note: Note
) -> DatasetSchema:
    """Adds the classes and weights to the training `rows`, moves some of those to validation, and finds the schema."""
    train = datasets["train"]
    holds_out = origins(settings).get("valid") == "train"
    survey = Survey(settings, train, note)
    survey.run(holds_out)
    coding = None
    if survey.labels is not None:
        coding, rows["train"]["label"] = find_coding(survey.labels, class_names(train), settings.multi_label, note)
        if settings.for_built_in_task and (coding.multi_label or isinstance(survey.labels[0], str)):
            _require_known_classes(settings, datasets, coding, survey.label_key)
    weights = attribute(train, "weights", "sample_weights") if settings.sampling == "weighted" else None
    if weights is not None:
        rows["train"]["weight"] = weights.astype(np.float64)
    if holds_out:
        held = hold_out_at_random(survey.digests, settings, note)
        rows["valid"] = {"index": rows["train"]["index"][held]}
        rows["train"] = select_rows(rows["train"], ~held)

    schema = DatasetSchema([], None, None, weights is not None)
    if coding:
        schema = _with_classes(schema, coding, rows["train"]["label"], note)
    return _with_fields(schema, settings, train, survey.label_key)


def _describe_stream(settings: CustomDataSettings, survey: StreamSurvey, note: Note) -> DatasetSchema:
    survey.read_training(note)
    if origins(settings).get("valid") == "train":
        note("data.valid is unset, and nothing can be held out of a stream. There is no validation.")
    schema = DatasetSchema([], None, None, False)
    if survey.labels:
        schema = _with_classes(
            schema, *find_coding(survey.labels, survey.class_names, settings.multi_label, note), note
        )
        # The rest of the stream may have any of the classes.
        schema = replace(schema, class_counts=[max(1, count) for count in schema.class_counts or ()])
    return _with_fields(schema, settings, survey.first, survey.label_key)


def _with_classes(schema: DatasetSchema, coding: LabelCoding, labels: Array, note: Note) -> DatasetSchema:
    schema = replace(schema, classes=coding.classes, class_counts=class_counts(labels, len(coding.classes)).tolist())
    if not coding.multi_label:
        return schema
    note_multi_label(labels, note)
    return replace(schema, multi_label=replace(coding.multi_label, rows=len(labels)))


def _require_known_classes(
    settings: CustomDataSettings, datasets: dict[str, Any], coding: LabelCoding, label_key: Key | None
) -> None:
    """Codes the other splits' labels now, so that a class that training lacks does not first fail an evaluation."""
    if coding.multi_label and coding.multi_label.width:
        return
    for split in datasets.keys() - {"train"}:
        survey = Survey(settings, datasets[split], lambda _: None)
        survey.run(False, label_key)
        coding.tensor(survey.labels)


def _with_fields(schema: DatasetSchema, settings: CustomDataSettings, dataset: Any, key: Key | None) -> DatasetSchema:
    """Describes one collated sample: its tensors, or for a built-in task all its inputs and where its label is."""
    reseed(CPU, "description")
    collate = collate_of(settings, dataset)
    if not (settings.for_built_in_task and schema.multi_label):  # torch's collate takes no set of classes.
        schema = replace(schema, fields=tensor_fields(collate([dataset[0]])))
    if not settings.for_built_in_task:
        return schema
    inputs = all_fields(inputs_and_labels(collate, [dataset[0]], key)[0])
    # What the tensors alone imply is left out, since the schema is part of the fingerprint.
    if schema.label_at == key and (inputs == schema.inputs or (schema.images() and inputs[0] == schema.inputs[0])):
        return schema
    return replace(schema, fields=inputs, label_key=key)
