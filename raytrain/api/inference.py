"""Loads a trained model, generates text or images with it, and classifies image files."""

import contextlib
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

from raytrain.config.parsing import Override
from raytrain.config.section import SettingError
from raytrain.data.files.sources import Source, find_sources
from raytrain.data.images.pixels import to_pixels
from raytrain.data.images.readers import is_image
from raytrain.data.images.schema import ImageSchema
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.engine.checkpoint.trained import ON_CPU, Trained, open_trained, require_average, weights_override
from raytrain.errors import InputError
from raytrain.rng import reseed
from raytrain.runs.folder import RunFolder
from raytrain.tasks.classifier import Classification
from raytrain.tasks.gan import Gan
from raytrain.tasks.language import LanguageModelling
from raytrain.tracking.terminal import Terminal

_MAX_IMAGES = 10_000
_BATCH_IMAGES = 64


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
    """Classifies image files, or those in folders.

    Each result has `file`, `class`, `probability`, and the `top` highest `probabilities` by class.
    """
    if top is not None and top < 1:
        raise InputError(f"--top cannot be {top}. Use 1 or more.")
    images = _image_files(files)
    predictions = []
    with open_run(run, checkpoint, weights, trust) as trained, trained.runtime.applied(), trained.runtime.autocast():
        task = trained.task
        schema = trained.schema
        if not isinstance(task, Classification):
            raise InputError(f"{run} is not a classifier. Use `raytrain generate` or `raytrain eval`.")
        if not isinstance(schema, ImageSchema):
            raise InputError(f"Only the Dataset of {run} knows how to read an image. Use raytrain.load_model.")
        for start in range(0, len(images), _BATCH_IMAGES):
            batch = images[start : start + _BATCH_IMAGES]
            with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch, torch.no_grad():
                pixels = np.stack(
                    [to_pixels(file.fetch(Path(scratch)), str(file), schema.shape, schema.levels) for file in batch]
                )
                rankings = task.ranked_classes(torch.tensor(pixels, device=trained.runtime.device))
            for file, ranking in zip(batch, rankings, strict=True):
                name, probability = ranking[0]
                predictions.append(
                    {"file": str(file), "class": name, "probability": probability, "probabilities": dict(ranking[:top])}
                )
    return predictions


def _image_files(names: tuple[str | os.PathLike[str], ...]) -> list[Source]:
    images = []
    for name in names:
        try:
            found = [
                file for file in find_sources({"predict": [os.fspath(name)]})["predict"] if file.named or is_image(file)
            ]
        except SettingError as error:
            raise InputError(str(error)) from None
        if not found:
            raise InputError(f"{os.fspath(name)} holds no images. Name image files, or a folder with batch.")
        images += found
    return images


def warn_of_unknown_words(tokenizer: Tokenizer, text: str) -> None:
    if tokenizer.unknown_token and (unknown := list(dict.fromkeys(tokenizer.unknown_in(text)))):
        more = f" and {len(unknown) - 20:,} more" if len(unknown) > 20 else ""
        Terminal().warn(f"Not in the vocabulary, so read as {tokenizer.unknown_token}: {' '.join(unknown[:20])}{more}")
