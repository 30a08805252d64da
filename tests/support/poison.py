"""A noisy regression in which some batches have targets that are far too large."""

import torch
from torch import nn
from torch.nn import functional as F

from raytrain import Loss, Phase, Task


def poisoned(task="Regression", at=(37, 38), size=1e4, **arguments):
    """The batches of the steps `at`, counted from 1, are poisoned. An epoch has 50 steps."""
    return {
        "run": {"dir": "run"},
        "data": {"kind": f"{__name__}:points", "train": {"count": 1200, "seed": 0}, "valid": {"count": 48, "seed": 1}},
        "model": f"{__name__}:Line",
        "task": {"kind": f"{__name__}:{task}", "args": {"at": list(at), "size": size, **arguments}},
        "optimizer": {"kind": "sgd", "lr": 0.03},
        "train": {"steps": 96, "batch_size": 24, "micro_batch_size": 8},
        "log": {"every_steps": 4},
        "checkpoint": {"every_seconds": None},
        "cluster": {"launcher": "local", "gpus_per_worker": 0},
        "tracking": {"uri": "none"},
    }


def points(count, seed):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 4, generator=generator)
    return torch.utils.data.TensorDataset(
        inputs, inputs.sum(1, keepdim=True) + torch.randn(count, 1, generator=generator)
    )


class Line(nn.Sequential):
    """It has two layers, so that large weights make larger gradients."""

    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Linear(4, 1))


class Regression(Task):
    """It carries a count of the updates in a row that were made."""

    capturable = True

    def __init__(self, model, at, size):
        super().__init__(model)
        self.at = tuple(at)
        self.size = size

    def loss(self, rows):
        inputs, targets = rows
        if self.model.training:
            targets = targets * (1 + self.size * sum(rows.step + 1 == step for step in self.at))
        age = rows.carry["age"] + 1 if rows.carry else torch.ones_like(inputs[:, 0])
        return Loss(self.distance(self.model(inputs), targets), len(inputs), {"age": age.sum()}, {"age": age})

    def distance(self, outputs, targets):
        return F.mse_loss(outputs, targets, reduction="sum")


class Saturating(Regression):
    """Large weights give it a high loss and no gradient, so it diverges to finite numbers."""

    def distance(self, outputs, targets):
        return (outputs.clamp(-20, 20) - targets).square().sum()


class TakingTurns(Regression):
    """Each layer is a phase, and only the second meets the poison."""

    def phases(self):
        return [Phase("first", self.model[0], self.clean_loss), Phase("second", self.model[1], self.loss)]

    def clean_loss(self, rows):
        return Loss(self.distance(self.model(rows[0]), rows[1]), len(rows[0]))
