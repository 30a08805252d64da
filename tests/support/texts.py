"""Preparing a text from a few files, and reading it back."""

import json
from pathlib import Path

import numpy as np

import raytrain
from raytrain.data.prepared.dataset import Dataset
from raytrain.storage.location import Location


def prepare(name, content=None, **settings):
    if content is not None:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return raytrain.prepare(
        {
            "data": {"train": name, "tokenizer": "byte", "valid_fraction": 0, "workers": None, **settings},
            "cluster.launcher": "local",
        }
    )


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def columns(summary, split="train"):
    rows = Dataset.open(Location.of(summary["dir"])).splits[split]
    return rows.take(np.arange(len(rows)))


def documents(summary, split="train"):
    """The text between the end tokens. A last document that lacks its end counts too."""
    tokenizer = Dataset.open(Location.of(summary["dir"])).schema
    tokens = columns(summary, split)["tokens"]
    pieces = np.split(tokens, np.flatnonzero(tokens == tokenizer.end) + 1)
    return [tokenizer.decode(piece[piece != tokenizer.end].tolist()) for piece in pieces if len(piece)]
