"""Metrics that need all of a split's predictions at once."""

import math

import torch
from torch import Tensor


def auroc(scores: Tensor, labels: Tensor) -> float:
    """The chance that a positive row scores above a negative one, with ties as half. NaN if either kind is absent."""
    if scores.isnan().any():  # They have no order, and would be ranked by their places.
        return math.nan
    positive = labels.flatten().bool()
    _, places, ties = torch.unique(scores.flatten(), return_inverse=True, return_counts=True)
    ranks = (ties.cumsum(0) - (ties.double() - 1) / 2)[places]
    positives, negatives = positive.sum().double(), (~positive).sum()
    return float((ranks[positive].sum() - positives * (positives + 1) / 2) / (positives * negatives))
