"""Fills an embedding from GloVe's or word2vec's text format: a word and its numbers on each line."""

import contextlib
import re
import tempfile
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from raytrain.config.section import SettingError
from raytrain.data.arrays import Array
from raytrain.data.files.decoding import NotTextError, lines_of, read_text
from raytrain.data.files.sources import Source, find_sources
from raytrain.data.notes import Note
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.text.tokenizers.base import tokenizer_of
from raytrain.errors import InputError

_COVERAGE_TOKENS = 1 << 22
_COVERAGE_ROWS = 1 << 16


def load_embedding(path: str, encoding: str, model: nn.Module, dataset: Dataset, note: Note) -> tuple[str, Tensor]:
    """Returns the name of the model's embedding matrix (vocabulary, width), and a copy with the file's vectors in it.

    A word without a vector of its own takes that of its lower case, or else keeps its initial weights.
    """
    tokenizer = tokenizer_of(dataset.schema)
    assert tokenizer
    words = tokenizer.vocabulary
    layer, table = _find_embedding(model, len(words))
    files = find_sources({"vectors": [path]})["vectors"]
    if len(files) > 1:
        raise SettingError("vectors", f"must be one file, and {path} holds {len(files)}. Name one.")
    vectors = _read(files[0], encoding, {*words, *map(str.lower, words)}, table.embedding_dim, note)
    found = {}
    for index, word in enumerate(words):
        key = word if word in vectors else word.lower()
        if key in vectors:
            found[index] = vectors[key]
    if not found:
        raise SettingError(
            "vectors", f"are from {files[0]}, which has none of the vocabulary. They suit data.tokenizer=word."
        )
    weight = table.weight.detach().clone()
    weight[list(found)] = torch.from_numpy(np.stack(list(found.values()))).to(weight.dtype)
    train = dataset.splits["train"]
    if tokenizer is dataset.schema:
        tokens = train.spans(np.array([0]), min(len(train), _COVERAGE_TOKENS))["tokens"]
    else:
        tokens = np.concatenate(train.take(np.arange(min(len(train), _COVERAGE_ROWS)))["tokens"])
    note(
        f"{files[0]} has vectors for {len(found):,} of {len(words):,} words ({len(found) / len(words):.1%}), "
        f"which are {np.isin(tokens, list(found)).mean():.1%} of the training text."
    )
    return f"{layer}.weight", weight


def _find_embedding(model: nn.Module, size: int) -> tuple[str, nn.Embedding]:
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding) and module.num_embeddings == size:
            return name, module
    raise SettingError("vectors", "need a model with an nn.Embedding of the vocabulary's size. Remove them.")


def _read(file: Source, encoding: str, wanted: set[str], width: int, note: Note) -> dict[str, Array]:
    """Checks the form of every line, and returns the first vector of each `wanted` word."""
    vectors: dict[str, Array] = {}
    is_first = True
    for number, line in _lines(file, encoding, note):
        parts = list(filter(None, line.replace("\t", " ").split(" ")))
        is_word2vec_header = is_first and len(parts) == 2 and all(map(str.isdecimal, parts))
        if not parts or is_word2vec_header:
            continue
        if is_first and len(parts) - 1 != width:
            raise SettingError(
                "vectors",
                f"are {len(parts) - 1} wide at {file}:{number}, and the embedding is {width}. Set model.hidden to "
                "their width, or model.embedding where the model has that. "
                "Each line is a word and its numbers, with spaces between.",
            )
        is_first = False
        # Some of GloVe's words have spaces in them, and a word may be a space. None ends in a fraction.
        word = unicodedata.normalize("NFC", " ".join(parts[:-width]))
        min_parts = width if line.startswith(" ") else width + 1
        if len(parts) < min_parts or re.search(r" -?\d[.,]\d+$", word):
            raise _malformed(f"{file}:{number}", width)
        if word in wanted and word not in vectors:
            vectors[word] = _numbers(parts[-width:], f"{file}:{number}")
    return vectors


def _numbers(parts: list[str], where: str) -> Array:
    with contextlib.suppress(ValueError):
        numbers = np.array([part.replace(",", ".") for part in parts], np.float32)
        if np.isfinite(numbers).all():
            return numbers
    raise _malformed(where, len(parts))


def _malformed(where: str, width: int) -> InputError:
    return InputError(f"{where}: this line is not a word and {width} numbers. Remove it, or download the file again.")


def _lines(file: Source, encoding: str, note: Note) -> Iterator[tuple[int, str]]:
    """Yields the numbered lines that can be decoded. Published files have a few words cut within a character."""
    file.download(note)
    unreadable = []
    with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
        text = read_text(file.fetch(Path(scratch)), str(file), encoding, errors="replace")
        try:
            for number, line in enumerate(lines_of(text, lambda line: f"{file}:{line}"), 1):
                if "\ufffd" in line:
                    unreadable.append(number)
                else:
                    yield number, line
        except NotTextError as error:
            advice = "init.vectors reads word2vec's text form, not its binary one. Set init.encoding"
            raise NotTextError(error.problem, advice) from None
    if unreadable:
        where = f"from {file}:{unreadable[0]} on"
        note(f"Skipped {len(unreadable):,} lines that are not {encoding}, {where}. init.encoding sets another.")
