"""Loads a language model with its tokenizer, and scores lines of text with it."""

import functools
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from raytrain.api.inference import open_run, warn_of_unknown_words
from raytrain.config.data import known_encoding
from raytrain.config.section import SettingError
from raytrain.data.files.decoding import NotTextError, lines_of, read_text
from raytrain.data.files.sources import find_sources
from raytrain.engine.checkpoint.trained import ON_CPU, Trained
from raytrain.errors import InputError
from raytrain.tasks.generation import LanguageModel
from raytrain.tasks.pairing import language_model_of

Lines = str | os.PathLike[str] | Sequence[str]


def load_language_model(
    run: str | os.PathLike[str], checkpoint: str | int = "best", *, weights: str | None = None, trust: bool = False
) -> LanguageModel:
    """Loads a model with its tokenizer, on the CPU. Its `read(text, state)` gives a new state, with `probabilities`."""
    with open_run(run, checkpoint, weights, trust, ON_CPU) as trained:
        return _language_model(trained, run)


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
    """Scores each line of a file or a list on its own, after `context` and its own line of `contexts`.

    Each result has `text`, its natural `log_probability`, its `count` of tokens, and if asked for its `tokens`.
    """
    texts = _read_lines(lines, encoding)
    line_contexts = [""] * len(texts) if contexts is None else _read_lines(contexts, encoding)
    if len(line_contexts) != len(texts):
        raise InputError(
            f"There are {len(texts):,} lines and {len(line_contexts):,} contexts. Give one context for each line."
        )
    with open_run(run, checkpoint, weights, trust) as trained, trained.runtime.applied(), trained.runtime.autocast():
        model = _language_model(trained, run)
        warn_of_unknown_words(model.tokenizer, " ".join([context, *line_contexts, *texts]))
        score_line = model.line_scorer(context, end)
        results = []
        for number, (text, line_context) in enumerate(zip(texts, line_contexts, strict=True), 1):
            try:
                scores = score_line(text, line_context)
            except InputError as error:
                raise InputError(f"Line {number}: {error}") from None
            total = sum(value for _, value in scores)
            result: dict[str, Any] = {"text": text, "log_probability": total, "count": len(scores)}
            if tokens:
                result["tokens"] = [{"token": token, "log_probability": value} for token, value in scores]
            results.append(result)
    return results


def _language_model(trained: Trained, run: object) -> LanguageModel:
    if (model := language_model_of(trained.task, trained.config, trained.schema)) is None:
        raise InputError(f"{run} is not a language model. Use `raytrain eval` or `raytrain predict`.")
    return model


def _read_lines(source: Lines, encoding: str | None) -> list[str]:
    if not isinstance(source, str | os.PathLike):
        return list(source)
    try:
        encoding = known_encoding(encoding or "utf-8")
    except ValueError as error:
        raise InputError(f"--encoding {error}") from None
    lines: list[str] = []
    try:
        files = find_sources({"score": [os.fspath(source)]})["score"]
        with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
            for file in files:
                text = read_text(file.fetch(Path(scratch)), str(file), encoding)
                lines += lines_of(text, functools.partial("{}:{}".format, file))
    except NotTextError as error:
        raise NotTextError(error.problem, "Set --encoding") from None
    except SettingError as error:
        raise InputError(str(error)) from None
    return lines
