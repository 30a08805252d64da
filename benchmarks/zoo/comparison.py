"""Measures how far a run is from the plain loop."""

import math
from dataclasses import dataclass

import torch

from benchmarks.zoo.case import Case
from benchmarks.zoo.plain import train_plainly
from tests.support.runs import curve, entries, stored

LOSS_TOLERANCE = 1e-5
WEIGHT_TOLERANCE = 1e-2
_LEAST_MOVEMENT = 1e-4  # What a tensor that hardly moves is measured against, since it still rounds.


@dataclass(frozen=True)
class Differences:
    """The largest differences between a run and the plain loop."""

    parameters: int
    loss: float
    """Of a training or validation loss, as a share of that loss."""
    weights: float
    """Of a final parameter or buffer, as a share of how far training has moved it. Both are root mean squares."""
    worst_loss: str
    worst_tensor: str

    @property
    def are_rounding(self) -> bool:
        return self.loss <= LOSS_TOLERANCE and self.weights <= WEIGHT_TOLERANCE


def compare(case: Case, batches: list[list[int]], folder: str) -> Differences:
    plain = train_plainly(case, batches)
    losses = {}
    for name, expected in plain.losses.items():
        found = curve(name, folder)
        for step, loss in expected.items():
            losses[f"{name} at step {step}"] = abs(found.get(step, math.nan) / loss - 1)  # A skipped step has none.
    saved = stored(run=folder)
    weights = {}
    for name, tensor in plain.last_weights.items():
        weights[name] = _distance(saved[name], tensor) / (
            _distance(plain.first_weights[name], tensor) + _LEAST_MOVEMENT
        )
    worst_loss = _largest(losses)
    worst_tensor = _largest(weights)
    return Differences(plain.parameters, losses[worst_loss], weights[worst_tensor], worst_loss, worst_tensor)


def logged_losses(folder: str) -> set[tuple[int, str, float]]:
    """Returns every loss in a run's journal. A step that ran twice adds to it only if it gave another loss."""
    logged = ((entry.step, name, value) for entry in entries(folder) for name, value in entry.metrics.items())
    return {(step, name, value) for step, name, value in logged if name.endswith("/loss")}


def _distance(one, other):
    return float((one.double() - other.double()).square().mean().sqrt())


def _largest(values):
    """Returns the key of the largest value. Unlike `max`, torch never passes over a NaN."""
    return list(values)[torch.tensor(list(values.values())).argmax()]
