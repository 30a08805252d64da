"""Metrics that need all of a split's predictions at once."""

import math

import torch
from torch import Tensor


def auroc(scores: Tensor, labels: Tensor) -> float:
    """Computes the area under the ROC curve from scores and binary labels, each (rows,).

    That is the chance that a positive row scores above a negative one, with ties as half. It is NaN if either class
    is absent, or if any score is NaN.
    """
    if scores.isnan().any():  # NaNs have no order, and would be ranked by their positions.
        return math.nan
    positive = labels.flatten().bool()
    _, inverse, ties = torch.unique(scores.flatten(), return_inverse=True, return_counts=True)
    ranks = (ties.cumsum(0) - (ties.double() - 1) / 2)[inverse]
    positives = positive.sum().double()
    negatives = (~positive).sum()
    return float((ranks[positive].sum() - positives * (positives + 1) / 2) / (positives * negatives))
