"""An embedding from GloVe's or word2vec's text format: a word and its numbers on each line."""

import contextlib
import re
import tempfile
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import nn

from raytrain.config.section import SettingError
from raytrain.data.files.decoding import lines_of, read_text
from raytrain.data.files.sources import Source, find_sources
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.shards import Array
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.engine.checkpoint.weights import Tensors
from raytrain.errors import InputError

_TOKENS_COUNTED = 1 << 22


def embedded(name: str, encoding: str, model: nn.Module, dataset: Dataset, note: Callable[[str], None]) -> Tensors:
    """A word without a vector of its own takes that of its lower case, or else keeps its first weights."""
    assert isinstance(dataset.schema, Tokenizer)
    words = dataset.schema.vocabulary
    tables = [
        item
        for item in model.named_modules()
        if isinstance(item[1], nn.Embedding) and item[1].num_embeddings == len(words)
    ]
    if not tables:
        raise SettingError("vectors", "need a model with an nn.Embedding of the vocabulary's size. Remove them.")
    (layer, table), files = tables[0], find_sources({"vectors": [name]})["vectors"]
    if len(files) > 1:
        raise SettingError("vectors", f"must be one file, and {name} holds {len(files)}. Name one.")
    vectors = _read(files[0], encoding, {*words, *map(str.lower, words)}, table.embedding_dim, note)
    found = {
        index: vectors[key]
        for index, word in enumerate(words)
        if (key := word if word in vectors else word.lower()) in vectors
    }
    if not found:
        raise SettingError(
            "vectors", f"are from {files[0]}, which has none of the vocabulary. They suit data.tokenizer=word."
        )
    weight = table.weight.detach().clone()
    weight[list(found)] = torch.from_numpy(np.stack(list(found.values()))).to(weight.dtype)
    train = dataset.splits["train"]
    tokens = train.stretches(np.array([0]), min(len(train), _TOKENS_COUNTED))["tokens"]
    note(
        f"{files[0]} has vectors for {len(found):,} of {len(words):,} words ({len(found) / len(words):.1%}), "
        f"which are {np.isin(tokens, list(found)).mean():.1%} of the training text."
    )
    return {f"{layer}.weight": weight}


def _read(file: Source, encoding: str, wanted: set[str], width: int, note: Callable[[str], None]) -> dict[str, Array]:
    vectors: dict[str, Array] = {}
    is_first = True
    for number, line in _lines(file, encoding, note):
        parts = list(filter(None, line.replace("\t", " ").split(" ")))
        if not parts or (is_first and len(parts) == 2 and all(map(str.isdecimal, parts))):  # word2vec's header.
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
        if len(parts) < width + (line[0] != " ") or re.search(r" -?\d[.,]\d+$", word):
            raise _malformed(f"{file}:{number}", width)
        if word in wanted and word not in vectors:
            vectors[word] = _numbers(parts[-width:], f"{file}:{number}")
    return vectors


def _numbers(parts: list[str], where: str) -> Array:
    with contextlib.suppress(ValueError):
        if np.isfinite(numbers := np.array([part.replace(",", ".") for part in parts], np.float32)).all():
            return numbers
    raise _malformed(where, len(parts))


def _malformed(where: str, width: int) -> InputError:
    return InputError(f"{where}: this line is not a word and {width} numbers. Remove it, or download the file again.")


def _lines(file: Source, encoding: str, note: Callable[[str], None]) -> Iterator[tuple[int, str]]:
    """Published files hold a few words that were cut in the middle of a character, so those do not stop the run."""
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
        except InputError as error:
            advice = "init.vectors reads word2vec's text form, not its binary one. Set init.encoding"
            raise InputError(str(error).replace("Set data.encoding", advice)) from None
    if unreadable:
        where = f"from {file}:{unreadable[0]} on"
        note(f"Skipped {len(unreadable):,} lines that are not {encoding}, {where}. init.encoding sets another.")
