"""Prepares tar shards and Parquet: counts them, writes their index, and describes what a slice of them holds."""

from dataclasses import replace

import torch

from raytrain.config.in_place import InPlaceSettings
from raytrain.data.files.sources import Files, all_files
from raytrain.data.images.schema import ImageSchema
from raytrain.data.in_place.indexing import IndexWriter
from raytrain.data.in_place.survey import ShardSurvey
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.schema import Schema
from raytrain.data.prepared.staging import Staging
from raytrain.rng import generators_restored
from raytrain.user_dataset.in_place import InPlaceLoader
from raytrain.user_dataset.loading import Request
from raytrain.user_dataset.samples import tensor_fields
from raytrain.user_dataset.schema import DatasetSchema


def prepare_in_place(settings: InPlaceSettings, sources: Files, staging: Staging, schema: Schema | None) -> Dataset:
    """With a `schema`, the samples take its classes."""
    known = schema if isinstance(schema, ImageSchema | DatasetSchema) else None
    survey = ShardSurvey(settings, sources, staging, known)
    index = IndexWriter(settings, survey, staging)
    index.write(holds_out=schema is None)
    if isinstance(schema, ImageSchema):
        survey.require_eight_bits()
    schema = schema or _schema(settings, survey, index)
    damaged = {name: {"damaged": split.damaged} for name, split in survey.splits.items() if split.damaged}
    return staging.finish(schema, damaged, {**schema.summary(), "shards": len(all_files(sources))})


def _schema(settings: InPlaceSettings, survey: ShardSurvey, index: IndexWriter) -> Schema:
    """Images that raytrain sizes are described like prepared ones, and anything else like a Dataset's samples."""
    classes = survey.classes.names if survey.is_labelled else None
    counts = index.class_counts.tolist()
    multi_label = survey.classes.multi_label
    if multi_label:
        multi_label = replace(multi_label, rows=index.rows["train"])
    if survey.has_images and not settings.transform:
        return replace(survey.image_schema(classes or ["0"], counts), multi_label=multi_label)
    assert index.first
    loader = InPlaceLoader(
        settings.model_copy(update={"loaders": 0}), None, lambda rows: rows, seed=0, takes_any_input=True
    )
    with generators_restored():
        (batch,) = loader.load([Request(index.first, (0, 0), 0)])
    if settings.for_built_in_task:
        classes = classes or ["0"]
        batch = batch["inputs"][0], torch.from_numpy(batch["label"])
    return DatasetSchema(tensor_fields(batch), classes, counts if classes else None, False, multi_label)
