"""Loads a trained model, and generates text or images with it."""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any

from PIL.Image import Image
from torch import nn

from raytrain.api.drawing import write_samples
from raytrain.config.parsing import Override
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.engine.checkpoint.trained import ON_CPU, Trained, open_trained, require_average, weights_override
from raytrain.engine.step.transfer import on_device
from raytrain.errors import InputError
from raytrain.rng import reseed
from raytrain.runs.folder import RunFolder
from raytrain.storage.destination import Destination
from raytrain.storage.location import Location
from raytrain.tasks.gan import Generation
from raytrain.tasks.generation import ChatModel
from raytrain.tasks.pairing import language_model_of
from raytrain.tasks.seq2seq import Seq2Seq
from raytrain.tasks.task import Slice
from raytrain.tracking.terminal import Terminal

_MAX_IMAGES = 10_000
_MAX_FILES = 1_000_000


@contextlib.contextmanager
def open_run(
    run: str | os.PathLike[str],
    checkpoint: str | int,
    weights: str | None,
    trust: bool,
    *overrides: Override,
    as_stored: bool = False,
    reads_data: bool = False,
) -> Iterator[Trained]:
    """Rebuilds a run's task from one of its checkpoints, with the raw or the averaged weights.

    `reads_data` says that the caller will read new inputs with the run's own code, if it has any.
    """
    settings = [*overrides, *weights_override(weights)]
    with open_trained(
        RunFolder.open(run),
        checkpoint,
        settings,
        trust,
        Terminal().warn,
        "inputs" if reads_data else "model",
        as_stored,
    ) as trained:
        require_average(trained.files, weights)
        yield trained


def load_model(
    run: str | os.PathLike[str], checkpoint: str | int = "best", *, weights: str | None = None, trust: bool = False
) -> nn.Module:
    """Loads a checkpoint's model, on the CPU and in evaluation mode. It needs only the run folder.

    `weights` is "raw" or "averaged"; by default those that the run evaluated. `trust` lets the run's own code run.
    """
    with open_run(run, checkpoint, weights, trust, ON_CPU, as_stored=True) as trained:
        return trained.task.model


def generate(
    run: str | os.PathLike[str],
    prompt: str = "",
    *,
    system: str = "",
    tokens: int = 300,
    temperature: float = 0.8,
    top_k: int | None = None,
    top_p: float | None = None,
    stop: bool = True,
    count: int = 100,
    label: str | int | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    checkpoint: str | int = "best",
    weights: str | None = None,
    trust: bool = False,
) -> str | Image:
    """Generates text with a language model, or a grid of `count` images of `label` with a GAN.

    The text is the prompt and at most `tokens` more. It ends where the model ends its document, unless `stop` is false.
    A chat model or a text-to-text model gives only its answer to the prompt, and the former takes a `system` prompt.
    With `out`, a GAN writes each image to a file of its own in that folder, whose name it returns.
    """
    for name, value, minimum in (("tokens", tokens, 1), ("temperature", temperature, 0), ("top-k", top_k, 1)):
        if value is not None and not minimum <= value < math.inf:
            raise InputError(f"--{name} cannot be {value}. Use {minimum} or more.")
    if not 1 <= count <= (most := _MAX_FILES if out else _MAX_IMAGES):
        raise InputError(f"--count cannot be {count}. Use 1 to {most:,}.")
    folder = Destination(Location.of(out), overwrite, is_folder=True) if out else None
    if top_p is not None and not 0 < top_p <= 1:
        raise InputError(f"--top-p cannot be {top_p}. Use more than 0, and at most 1.")
    with open_run(run, checkpoint, weights, trust) as trained, trained.runtime.applied(), trained.runtime.autocast():
        task = trained.task
        reseed(trained.runtime.device, seed, "generate")
        model = language_model_of(task, trained.config, trained.schema)
        if label is not None and (model or isinstance(task, Seq2Seq)):
            raise InputError(f"{run} is a language model, which has no classes. Use --prompt, not --label.")
        if folder and not isinstance(task, Generation):
            raise InputError(f"{run} is not a GAN, so it draws no images for the folder {out}. Remove it.")
        if isinstance(model, ChatModel):
            return model.generate(prompt, tokens, temperature, top_k, top_p, stop, system)
        if system:
            raise InputError(f"{run} was not trained on chats, so it takes no --system. Remove it.")
        if model:
            warn_of_unknown_words(model.tokenizer, prompt)
            return model.generate(prompt, tokens, temperature, top_k, top_p, stop)
        if isinstance(task, Seq2Seq):
            rows = Slice(on_device(task.schema.inputs_of([(prompt,)]), trained.runtime.device))
            sampling: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "num_beams": 1}
            return task.write(rows, tokens, do_sample=temperature > 0, **(sampling if temperature else {}))[0]
        if isinstance(task, Generation):
            if prompt:
                raise InputError(f"{run} is a GAN, which takes no prompt. A conditional one takes --label.")
            index = None if label is None else task.class_index(str(label))
            if folder is None:
                return task.grid(count, index)
            write_samples(task, count, index, folder, trained.runtime.device)
            return str(folder.location)
    raise InputError(f"{run} is neither a language model nor a GAN. Use `raytrain predict` or `raytrain eval`.")


def draws_images(run: str | os.PathLike[str]) -> bool:
    record = RunFolder.open(run).record()
    return record is not None and record.config["task"]["kind"] in ("gan", "gan_encoder")


def warn_of_unknown_words(tokenizer: Tokenizer, text: str) -> None:
    if tokenizer.unknown_token and (unknown := list(dict.fromkeys(tokenizer.unknown_in(text)))):
        more = f" and {len(unknown) - 20:,} more" if len(unknown) > 20 else ""
        Terminal().warn(f"Not in the vocabulary, so read as {tokenizer.unknown_token}: {' '.join(unknown[:20])}{more}")
