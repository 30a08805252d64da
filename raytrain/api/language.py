"""Asking a language model for probabilities."""

import functools
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from raytrain.api.inference import opened, warn_of_unknown_words
from raytrain.config.data import known_encoding
from raytrain.config.section import SettingError
from raytrain.data.files.decoding import lines_of, read_text
from raytrain.data.files.sources import find_sources
from raytrain.engine.checkpoint.trained import ON_CPU, Trained
from raytrain.errors import InputError
from raytrain.tasks.language import LanguageModelling
from raytrain.tasks.reading import LanguageModel

Lines = str | os.PathLike[str] | Sequence[str]


def load_language_model(
    run: str | os.PathLike[str], checkpoint: str | int = "best", *, weights: str | None = None, trust: bool = False
) -> LanguageModel:
    """A model with its tokenizer, on the CPU. `read(text, state)` gives a new state, with `probabilities`."""
    with opened(run, checkpoint, weights, trust, ON_CPU) as trained:
        return _reader(trained, run)


def score(
    run: str | os.PathLike[str],
    lines: Lines,
    *,
    context: str = "",
    contexts: Lines | None = None,
    tokens: bool = False,
    end: bool = True,
    encoding: str | None = None,
    checkpoint: str | int = "best",
    weights: str | None = None,
    trust: bool = False,
) -> list[dict[str, Any]]:
    """For each line of a file or a list, on its own: `text`, `log_probability`, `count`, and its `tokens`."""
    texts = _lines(lines, encoding)
    own = [""] * len(texts) if contexts is None else _lines(contexts, encoding)
    if len(own) != len(texts):
        raise InputError(f"There are {len(texts):,} lines and {len(own):,} contexts. Give one context for each line.")
    with opened(run, checkpoint, weights, trust) as trained, trained.runtime.applied(), trained.runtime.autocast():
        reader = _reader(trained, run)
        warn_of_unknown_words(reader, " ".join([context, *own, *texts]))
        line_scores = reader.line_scorer(context, end)
        scored = []
        for number, (text, before) in enumerate(zip(texts, own, strict=True), 1):
            try:
                scores = line_scores(text, before)
            except InputError as error:
                raise InputError(f"Line {number}: {error}") from None
            each = {"tokens": [{"token": token, "log_probability": value} for token, value in scores]} if tokens else {}
            scored.append(
                {"text": text, "log_probability": sum(value for _, value in scores), "count": len(scores), **each}
            )
    return scored


def _reader(trained: Trained, run: object) -> LanguageModel:
    if not isinstance(trained.task, LanguageModelling):
        raise InputError(f"{run} is not a language model. Use `raytrain eval` or `raytrain predict`.")
    return trained.task.reader


def _lines(source: Lines, encoding: str | None) -> list[str]:
    if not isinstance(source, str | os.PathLike):
        return list(source)
    try:
        encoding = known_encoding(encoding or "utf-8")
    except ValueError as error:
        raise InputError(f"--encoding {error}") from None
    try:
        files = find_sources({"score": [os.fspath(source)]})["score"]
        with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
            texts = ((file, read_text(file.fetch(Path(scratch)), str(file), encoding)) for file in files)
            return [line for file, text in texts for line in lines_of(text, functools.partial("{}:{}".format, file))]
    except (SettingError, InputError) as error:
        raise InputError(str(error).replace("data.encoding", "--encoding")) from None
