"""Users' Datasets with every kind of input and label, and models that read them. A sample's number gives its class."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import raytrain
from raytrain.api.inference import open_run
from raytrain.config.loading import load_config
from raytrain.data.prepared.dataset import Dataset
from raytrain.engine.building import build_task
from raytrain.exports import serving
from raytrain.storage.location import Location
from tests.support.own import own

NAMES = ["ant", "bee", "cow"]
COUNT = 12


def features(index):
    return torch.randn(4, generator=torch.Generator().manual_seed(index)) + F.one_hot(torch.tensor(index % 3), 4)


def tokens(index):
    return torch.tensor([1 + index % 3] + [4] * (index % 4))


def classes(index):
    """Any number of the three, from none to all."""
    return [bit for bit in range(3) if index >> bit & 1]


def vector(index):
    return torch.tensor([float(bit in classes(index)) for bit in range(3)])


X = torch.stack([features(index) for index in range(COUNT)])
VECTORS = torch.stack([vector(index) for index in range(COUNT)])


def padded(rows):
    return nn.utils.rnn.pad_sequence(list(rows), batch_first=True)


SAMPLES = {
    "features": lambda index: (features(index), index % 3),
    "numpy": lambda index: (features(index).numpy(), np.int32(index % 3)),
    "tensors": lambda index: (features(index), torch.tensor(index % 3)),
    "columns": lambda index: (features(index), torch.tensor([index % 3.0])),
    "names": lambda index: {"label": NAMES[index % 3], "id": index, "features": features(index)},
    "indexed": lambda index: (features(index), index % 3, index),
    "bools": lambda index: (features(index), index % 3 == 0),
    "one_hot": lambda index: (features(index), np.eye(3)[index % 3]),
    "soft": lambda index: (features(index), 0.7 * torch.eye(3)[index % 3] + 0.1),
    "spectrogram": lambda index: (-40 * features(index).double().view(1, 2, 2), index % 3),
    "grid": lambda index: ((features(index) > 0).long().view(1, 2, 2), index % 3),
    "pair": lambda index: (features(index), features(index + 50), index % 3),
    "nested": lambda index: ((features(index), features(index + 50)), index % 3),
    "tokens": lambda index: (tokens(index), index % 3),
    "text": lambda index: (" ".join(map(str, tokens(index).tolist())), NAMES[index % 3]),
    "domain": lambda index: (features(index), index % 3, index % 2),
    "multi_hot": lambda index: (features(index), vector(index)),
    "bit_lists": lambda index: (features(index), vector(index).int().tolist()),
    "lists": lambda index: (features(index), classes(index)),
    "sets": lambda index: {"x": features(index), "labels": {NAMES[bit] for bit in classes(index)}},
    "joined": lambda index: (features(index), ";".join(NAMES[bit] for bit in classes(index))),
    "shares": lambda index: (features(index), 0.8 * vector(index) + 0.1),
    "numbers": lambda index: (features(index), index / 7),
    "heads": lambda index: (features(index), torch.tensor([index % 3, index % 4])),
    "masks": lambda index: (features(index), torch.eye(3)),
}


def samples(name, split):
    return [SAMPLES[name](index) for index in range(COUNT)]


class Shifted(list):
    """Its `labels` count from 1, and its samples' from 0."""

    def __init__(self, split, name):
        super().__init__(samples(name, split))
        self.labels = [label + 1 for _, label in self]


def stranger(split, name):
    return [*samples(name, split), *[("1", "dog")] * (split == "valid")]


def with_lengths(batch):
    ids, labels = zip(*batch, strict=True)
    return padded(ids), torch.tensor(list(map(len, ids))), torch.tensor(labels)


def label_first(batch):
    ids, lengths, labels = with_lengths(batch)
    return labels, ids, lengths


def as_keywords(batch):
    ids, lengths, labels = with_lengths(batch)
    return {"lengths": lengths, "labels": labels, "ids": ids, "source": ["web"] * len(ids)}


def as_encoding(batch):
    from transformers import BatchEncoding

    ids, lengths, labels = with_lengths(batch)
    return BatchEncoding({"lengths": lengths, "ids": ids}), labels


def padding_classes(batch):
    inputs, labels = zip(*batch, strict=True)
    rows = [torch.tensor(label, dtype=torch.int64) for label in labels]
    return torch.stack(inputs), nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)


class Flat(nn.Linear):
    def __init__(self, class_count, outputs=None, dtype="float32"):
        super().__init__(4, outputs or class_count, dtype=getattr(torch, dtype))

    def forward(self, inputs):
        return super().forward(inputs.flatten(1).to(self.weight.dtype)).squeeze()


class Pair(nn.Bilinear):
    def __init__(self, class_count):
        super().__init__(4, 4, class_count)


class Bag(nn.Module):
    def __init__(self, class_count):
        super().__init__()
        self.embedding = nn.Embedding(5, class_count, padding_idx=0)

    def forward(self, ids, lengths):
        return SimpleNamespace(logits=self.embedding(ids).sum(1) / lengths[:, None])


class Reader(Bag):
    def forward(self, texts, limit=9):
        rows = [torch.tensor(list(map(int, text.split()))[:limit]) for text in texts]
        return {"logits": super().forward(padded(rows), torch.tensor(list(map(len, rows)))).logits}


def labelled(name, model="Flat", collate=None, data="samples", **model_args):
    """Two steps of plain gradient descent on all the samples, in slices of which the last has one row."""
    return {
        **own(),
        "data": {"kind": f"{__name__}:{data}", "args": {"name": name}, "collate": collate and f"{__name__}:{collate}"},
        "model": {"kind": f"{__name__}:{model}", "args": model_args},
        "task": {"kind": "classifier"},
        "optimizer": {"kind": "sgd", "lr": 0.01, "momentum": 0},
        "train": {"steps": 2, "batch_size": COUNT, "micro_batch_size": COUNT - 1},
    }


def task_of(config, *overrides):
    schema = Dataset.open(Location.of(raytrain.prepare(config, *overrides)["dir"])).schema
    return build_task(load_config(config, overrides), schema, torch.device("cpu"))


def served():
    """The run's model as MLflow would load it, without MLflow's checks of a request, which take seconds to import."""
    with open_run("run", "best", None, True) as trained:
        serving.write_served_files(trained, Path("served"), None)
    return serving._load_pyfunc("served")
