"""Runs a trained model on the images, rows or texts of some files."""

import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from raytrain.api.inference import open_run
from raytrain.config.data import TableSettings
from raytrain.config.section import SettingError
from raytrain.config.sequences import TextsSettings
from raytrain.data.arrays import Columns, row_count, select_rows
from raytrain.data.files.sources import Source, find_sources
from raytrain.data.images.pixels import to_pixels
from raytrain.data.images.readers import is_image
from raytrain.data.images.schema import ImageSchema
from raytrain.data.sequences.schema import TextsSchema
from raytrain.data.sequences.texts import read_texts
from raytrain.data.tables.preparation import read_inputs
from raytrain.data.tables.schema import TableSchema
from raytrain.engine.checkpoint.trained import Trained
from raytrain.engine.step.transfer import on_device
from raytrain.errors import InputError
from raytrain.tasks.classifier import Classification
from raytrain.tasks.regression import Regression
from raytrain.tasks.seq2seq import Seq2Seq
from raytrain.tasks.task import Slice

_BATCH_ROWS = 64

_Batches = Iterator[tuple[list[dict[str, Any]], Columns]]
"""For each batch, where its rows come from, and their inputs."""


def predict(
    run: str | os.PathLike[str],
    *files: str | os.PathLike[str],
    top: int | None = 5,
    checkpoint: str | int = "best",
    weights: str | None = None,
    trust: bool = False,
) -> list[dict[str, Any]]:
    """Predicts for image files, or those in folders. A run on a table or on texts takes the rows of files like its own.

    Each result has its `file`, and there its `row`, counted from 1. A classifier's has `class`, `probability`, and the
    `top` highest `probabilities` by class. If a row may have several classes, `classes` lists those that are more
    likely than not. A regression's result has `value`, and a text-to-text model's has `text`.
    """
    if top is not None and top < 1:
        raise InputError(f"--top cannot be {top}. Use 1 or more.")
    sources = {os.fspath(name): _found(os.fspath(name)) for name in files}
    predictions = []
    with open_run(run, checkpoint, weights, trust) as trained, trained.runtime.applied(), trained.runtime.autocast():
        task = trained.task
        if not isinstance(task, Classification | Regression | Seq2Seq):
            raise InputError(f"{run} is not a classifier. Use `raytrain generate` or `raytrain eval`.")
        for origins, columns in _batches(sources, trained, run):
            with torch.no_grad():
                results = task.results(Slice(on_device(columns, trained.runtime.device)), len(origins))
            for origin, result in zip(origins, results, strict=True):
                if "probabilities" in result:
                    result["probabilities"] = dict(itertools.islice(result["probabilities"].items(), top))
                predictions.append(origin | result)
    return predictions


def _batches(sources: dict[str, list[Source]], trained: Trained, run: object) -> _Batches:
    match trained.schema, trained.config.data:
        case ImageSchema() as schema, _:
            return _image_batches(sources, schema)
        case TableSchema() as schema, TableSettings() as settings:
            return _table_batches(sources, schema, settings)
        case TextsSchema() as schema, TextsSettings() as settings:
            return _text_batches(sources, schema, settings)
    raise InputError(
        f"Only the Dataset of {run} knows how to read a file. Use raytrain.load_model, or export the run "
        "with --format mlflow."
    )


def _found(name: str) -> list[Source]:
    try:
        return find_sources({"predict": [name]})["predict"]
    except SettingError as error:
        raise InputError(str(error)) from None


def _image_batches(sources: dict[str, list[Source]], schema: ImageSchema) -> _Batches:
    images = []
    for name, files in sources.items():
        if not (found := [file for file in files if file.named or is_image(file)]):
            raise InputError(f"{name} holds no images. Name image files, or a folder with some.")
        images += found
    for start in range(0, len(images), _BATCH_ROWS):
        batch = images[start : start + _BATCH_ROWS]
        with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
            pixels = [
                to_pixels(file.fetch(Path(scratch)), str(file), schema.shape, schema.levels, crop=schema.crop)
                for file in batch
            ]
        yield [{"file": str(file)} for file in batch], {"image": np.stack(pixels)}


def _table_batches(sources: dict[str, list[Source]], schema: TableSchema, settings: TableSettings) -> _Batches:
    for file in itertools.chain(*sources.values()):
        numbers = itertools.count(1)
        for block in read_inputs(file, schema, settings):
            for start in range(0, row_count(block), _BATCH_ROWS):
                rows = select_rows(block, slice(start, start + _BATCH_ROWS))
                yield [{"file": str(file), "row": next(numbers)} for _ in range(row_count(rows))], rows


def _text_batches(sources: dict[str, list[Source]], schema: TextsSchema, settings: TextsSettings) -> _Batches:
    for file in itertools.chain(*sources.values()):
        rows = enumerate(read_texts(file, schema, settings), 1)
        while batch := dict(itertools.islice(rows, _BATCH_ROWS)):
            yield [{"file": str(file), "row": number} for number in batch], schema.inputs_of(list(batch.values()))
