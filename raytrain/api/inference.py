"""Using a trained model."""

import math
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import nn

from raytrain.config.section import SettingError, suggestion
from raytrain.data.images.pixels import to_pixels
from raytrain.data.images.readers import is_image
from raytrain.data.sources import Source, find_sources
from raytrain.engine.seeds import reseed
from raytrain.engine.trained import open_trained
from raytrain.errors import InputError
from raytrain.runs.folder import RunFolder
from raytrain.tasks.classifier import Classification
from raytrain.tasks.gan import Gan
from raytrain.tasks.images import as_input
from raytrain.tasks.language import LanguageModelling
from raytrain.tracking.terminal import Terminal

_MOST_IMAGES = 10_000
_IMAGES_AT_ONCE = 64


def load_model(run: str | os.PathLike[str], checkpoint: str | int = "best", *, trust: bool = False) -> nn.Module:
    """A checkpoint's model, on the CPU and in evaluation mode. It needs only the run folder."""
    on_cpu = {"cluster.gpus_per_worker": 0}
    return open_trained(RunFolder.open(run), checkpoint, [on_cpu], trust, Terminal().warn).task.model


def generate(
    run: str | os.PathLike[str],
    prompt: str = "",
    *,
    tokens: int = 300,
    temperature: float = 0.8,
    top_k: int | None = None,
    count: int = 100,
    label: str | int | None = None,
    seed: int = 0,
    checkpoint: str | int = "best",
    trust: bool = False,
) -> str | Image:
    """From a language model, the prompt and `tokens` more. From a GAN, a grid of `count` images of class `label`."""
    for name, value, least in (("tokens", tokens, 1), ("temperature", temperature, 0), ("top-k", top_k, 1)):
        if value is not None and not least <= value < math.inf:
            raise InputError(f"--{name} cannot be {value}. Use {least} or more.")
    if not 1 <= count <= _MOST_IMAGES:
        raise InputError(f"--count cannot be {count}. Use 1 to {_MOST_IMAGES:,}.")
    terminal = Terminal()
    trained = open_trained(RunFolder.open(run), checkpoint, [], trust, terminal.warn)
    task = trained.task
    with trained.runtime.applied(), trained.runtime.autocast():
        reseed(trained.runtime.device, seed, "generate")
        if isinstance(task, LanguageModelling):
            if label is not None:
                raise InputError(f"{run} is a language model, which has no classes. Use --prompt, not --label.")
            _warn_of_unknown_words(task, prompt, terminal)
            return task.generate(prompt, tokens, temperature, top_k)
        if isinstance(task, Gan):
            if prompt:
                raise InputError(f"{run} is a GAN, which takes no prompt. A conditional one takes --label.")
            return task.grid(count, None if label is None else _class_index(task, str(label)))
    raise InputError(f"{run} is neither a language model nor a GAN. Use `raytrain predict` or `raytrain eval`.")


def predict(
    run: str | os.PathLike[str],
    *files: str | os.PathLike[str],
    top: int | None = 5,
    checkpoint: str | int = "best",
    trust: bool = False,
) -> list[dict[str, Any]]:
    """For each image file, or each in a folder: `file`, `class`, `probability`, and the `top` `probabilities`."""
    if top is not None and top < 1:
        raise InputError(f"--top cannot be {top}. Use 1 or more.")
    folder, images = RunFolder.open(run), _image_files(files)
    trained = open_trained(folder, checkpoint, [], trust, Terminal().warn)
    task, runtime = trained.task, trained.runtime
    if not isinstance(task, Classification):
        raise InputError(f"{run} is not a classifier. Use `raytrain generate` or `raytrain eval`.")
    predictions = []
    for start in range(0, len(images), _IMAGES_AT_ONCE):
        some = images[start : start + _IMAGES_AT_ONCE]
        with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
            pixels = np.stack([to_pixels(file.fetch(Path(scratch)), str(file), task.schema.shape) for file in some])
        with runtime.applied(), runtime.autocast(), torch.no_grad():
            logits = task.model(as_input(torch.tensor(pixels, device=runtime.device)))
        for file, row in zip(some, logits.double().softmax(1).tolist(), strict=True):
            ranked = sorted(zip(task.classes, row, strict=True), key=lambda pair: -pair[1])[:top]
            name, probability = ranked[0]
            predictions.append(
                {"file": str(file), "class": name, "probability": probability, "probabilities": dict(ranked)}
            )
    return predictions


def _image_files(names: tuple[str | os.PathLike[str], ...]) -> list[Source]:
    images = []
    for name in [os.fspath(each) for each in names]:
        try:
            found = [file for file in find_sources({"predict": [name]})["predict"] if file.named or is_image(file)]
        except SettingError as error:
            raise InputError(str(error)) from None
        if not found:
            raise InputError(f"{name} holds no images. Name image files, or a folder with some.")
        images += found
    return images


def _class_index(task: Gan, label: str) -> int:
    if not task.conditional:
        raise InputError("This GAN was not given classes, so it takes no --label. Train with model.conditional=true.")
    if label not in task.classes:
        raise InputError(f"--label cannot be {label!r}. {suggestion(label, task.classes)}")
    return task.classes.index(label)


def _warn_of_unknown_words(task: LanguageModelling, prompt: str, terminal: Terminal) -> None:
    tokenizer = task.tokenizer
    unknown = [token for tokens in tokenizer.split([prompt]) for token in tokenizer.unknown(tokens)]
    if unknown and tokenizer.unknown_token:
        terminal.warn(f"Not in the vocabulary, so read as {tokenizer.unknown_token}: {' '.join(unknown)}")
