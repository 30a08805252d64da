"""Users' own data, collates and tasks, for the tests of what a batch holds."""

import json
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

from raytrain import Loss, Task


def scale():
    return nn.Linear(1, 1)


class Describing(Task):
    """Writes down each column's type, shape beyond the rows, and largest value, in training and in evaluation."""

    def loss(self, rows):
        columns = {key: [str(value.dtype), list(value.shape[1:]), value.max().item()] for key, value in rows.items()}
        Path("train.json" if self.model.training else "valid.json").write_text(json.dumps(columns))
        return Loss(self.model.weight.square().sum(), 1)


class Tagged(dict):
    """A collate's own dict, with a constructor and a method."""

    def __init__(self, samples):
        super().__init__(torch.utils.data.default_collate(samples))

    def labelled(self):
        return (self["labels"] >= 0).sum()


def tagged_points():
    """Seven samples, of which two have a label."""
    features = torch.randn(7, 3, generator=torch.Generator().manual_seed(0))
    labels = [0, -100, -100, -100, -100, -100, 1]
    return [{"features": row, "labels": label} for row, label in zip(features, labels, strict=True)]


class Tagger(nn.Linear):
    """Returns its own mean loss, as a Hugging Face model does. Its first weights are fixed."""

    def __init__(self):
        super().__init__(3, 2, bias=False)
        nn.init.eye_(self.weight)

    def forward(self, features, labels):
        losses = F.cross_entropy(super().forward(features), labels, reduction="none")
        return losses.sum() / (labels >= 0).sum()


class Tagging(Task):
    def __init__(self, model, count_on_host):
        super().__init__(model)
        self.count_on_host = count_on_host

    def loss(self, rows):
        count = rows.labelled()
        return Loss.mean(self.model(**rows), int(count) if self.count_on_host else count)
