"""Loads a trained model, generates text or images with it, and classifies image files or tables."""

import contextlib
import itertools
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import nn

from raytrain.config.data import TableSettings
from raytrain.config.parsing import Override
from raytrain.config.section import SettingError
from raytrain.data.arrays import Columns, row_count, select_rows
from raytrain.data.files.sources import Source, find_sources
from raytrain.data.images.pixels import to_pixels
from raytrain.data.images.readers import is_image
from raytrain.data.images.schema import ImageSchema
from raytrain.data.tables.preparation import read_inputs
from raytrain.data.tables.schema import TableSchema
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.engine.checkpoint.trained import ON_CPU, Trained, open_trained, require_average, weights_override
from raytrain.engine.step.transfer import on_device
from raytrain.errors import InputError
from raytrain.rng import reseed
from raytrain.runs.folder import RunFolder
from raytrain.tasks.classifier import Classification
from raytrain.tasks.gan import Gan
from raytrain.tasks.language import LanguageModelling
from raytrain.tasks.task import Slice
from raytrain.tracking.terminal import Terminal

_MAX_IMAGES = 10_000
_BATCH_ROWS = 64

_Batches = Iterator[tuple[list[dict[str, Any]], Columns]]
"""For each batch, where its rows come from, and their inputs."""


@contextlib.contextmanager
def open_run(
    run: str | os.PathLike[str], checkpoint: str | int, weights: str | None, trust: bool, *overrides: Override
) -> Iterator[Trained]:
    """Rebuilds a run's task from one of its checkpoints, with the raw or the averaged weights."""
    settings = [*overrides, *weights_override(weights)]
    with open_trained(RunFolder.open(run), checkpoint, settings, trust, Terminal().warn) as trained:
        require_average(trained.files, weights)
        yield trained


def load_model(
    run: str | os.PathLike[str], checkpoint: str | int = "best", *, weights: str | None = None, trust: bool = False
) -> nn.Module:
    """Loads a checkpoint's model, on the CPU and in evaluation mode. It needs only the run folder.

    `weights` is "raw" or "averaged"; by default those that the run evaluated. `trust` lets the run's own code run.
    """
    with open_run(run, checkpoint, weights, trust, ON_CPU) as trained:
        return trained.task.model


def generate(
    run: str | os.PathLike[str],
    prompt: str = "",
    *,
    tokens: int = 300,
    temperature: float = 0.8,
    top_k: int | None = None,
    top_p: float | None = None,
    stop: bool = True,
    count: int = 100,
    label: str | int | None = None,
    seed: int = 0,
    checkpoint: str | int = "best",
    weights: str | None = None,
    trust: bool = False,
) -> str | Image:
    """Generates text with a language model, or a grid of `count` images of `label` with a GAN.

    The text is the prompt and at most `tokens` more. It ends where the model ends its document, unless `stop` is false.
    """
    for name, value, minimum in (("tokens", tokens, 1), ("temperature", temperature, 0), ("top-k", top_k, 1)):
        if value is not None and not minimum <= value < math.inf:
            raise InputError(f"--{name} cannot be {value}. Use {minimum} or more.")
    if not 1 <= count <= _MAX_IMAGES:
        raise InputError(f"--count cannot be {count}. Use 1 to {_MAX_IMAGES:,}.")
    if top_p is not None and not 0 < top_p <= 1:
        raise InputError(f"--top-p cannot be {top_p}. Use more than 0, and at most 1.")
    with open_run(run, checkpoint, weights, trust) as trained, trained.runtime.applied(), trained.runtime.autocast():
        task = trained.task
        reseed(trained.runtime.device, seed, "generate")
        if isinstance(task, LanguageModelling):
            if label is not None:
                raise InputError(f"{run} is a language model, which has no classes. Use --prompt, not --label.")
            warn_of_unknown_words(task.language_model.tokenizer, prompt)
            return task.language_model.generate(prompt, tokens, temperature, top_k, top_p, stop)
        if isinstance(task, Gan):
            if prompt:
                raise InputError(f"{run} is a GAN, which takes no prompt. A conditional one takes --label.")
            return task.grid(count, None if label is None else task.class_index(str(label)))
    raise InputError(f"{run} is neither a language model nor a GAN. Use `raytrain predict` or `raytrain eval`.")


def predict(
    run: str | os.PathLike[str],
    *files: str | os.PathLike[str],
    top: int | None = 5,
    checkpoint: str | int = "best",
    weights: str | None = None,
    trust: bool = False,
) -> list[dict[str, Any]]:
    """Classifies image files, or those in folders. A run on a table classifies the rows of tables.

    Each result has `file`, `class`, `probability`, and the `top` highest `probabilities` by class. A table's has its
    `row`, counted from 1. If a row may have several classes, `classes` lists those that are more likely than not.
    """
    if top is not None and top < 1:
        raise InputError(f"--top cannot be {top}. Use 1 or more.")
    sources = {os.fspath(name): _found(os.fspath(name)) for name in files}
    predictions = []
    with open_run(run, checkpoint, weights, trust) as trained, trained.runtime.applied(), trained.runtime.autocast():
        task = trained.task
        schema = trained.schema
        data = trained.config.data
        if not isinstance(task, Classification):
            raise InputError(f"{run} is not a classifier. Use `raytrain generate` or `raytrain eval`.")
        if isinstance(schema, ImageSchema):
            batches = _image_batches(sources, schema)
        elif isinstance(schema, TableSchema) and isinstance(data, TableSettings):
            batches = _table_batches(sources, schema, data)
        else:
            raise InputError(
                f"Only the Dataset of {run} knows how to read a file. Use raytrain.load_model, or export the run "
                "with --format mlflow."
            )
        for origins, columns in batches:
            with torch.no_grad():
                results = task.classify(Slice(on_device(columns, trained.runtime.device)), len(origins))
            for origin, result in zip(origins, results, strict=True):
                likeliest = dict(itertools.islice(result["probabilities"].items(), top))
                predictions.append({**origin, **result, "probabilities": likeliest})
    return predictions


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
            pixels = [to_pixels(file.fetch(Path(scratch)), str(file), schema.shape, schema.levels) for file in batch]
        yield [{"file": str(file)} for file in batch], {"image": np.stack(pixels)}


def _table_batches(sources: dict[str, list[Source]], schema: TableSchema, settings: TableSettings) -> _Batches:
    for file in itertools.chain(*sources.values()):
        numbers = itertools.count(1)
        for block in read_inputs(file, schema, settings):
            for start in range(0, row_count(block), _BATCH_ROWS):
                rows = select_rows(block, slice(start, start + _BATCH_ROWS))
                yield [{"file": str(file), "row": next(numbers)} for _ in range(row_count(rows))], rows


def warn_of_unknown_words(tokenizer: Tokenizer, text: str) -> None:
    if tokenizer.unknown_token and (unknown := list(dict.fromkeys(tokenizer.unknown_in(text)))):
        more = f" and {len(unknown) - 20:,} more" if len(unknown) > 20 else ""
        Terminal().warn(f"Not in the vocabulary, so read as {tokenizer.unknown_token}: {' '.join(unknown[:20])}{more}")
