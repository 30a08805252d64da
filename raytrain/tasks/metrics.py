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
    ranks = _ranks(scores.flatten())
    positives = positive.sum().double()
    negatives = (~positive).sum()
    return float((ranks[positive].sum() - positives * (positives + 1) / 2) / (positives * negatives))


def average_precision(scores: Tensor, labels: Tensor) -> float:
    """Averages, over the positive rows, the precision among the rows that score at least as high.

    The scores and the binary labels are each (rows,). It is NaN without a positive row, or if any score is NaN.
    """
    if scores.isnan().any():
        return math.nan
    _, inverse, ties = torch.unique(-scores, return_inverse=True, return_counts=True)
    positives = torch.bincount(inverse[labels.bool()], minlength=len(ties)).double()
    precisions = positives.cumsum(0) / ties.cumsum(0)
    return float((precisions * positives).sum() / positives.sum())


def pearson(first: Tensor, second: Tensor) -> float:
    """Computes the correlation of two vectors. It is NaN if either is constant."""
    first = first.double() - first.double().mean()
    second = second.double() - second.double().mean()
    return float(first @ second / (first.norm() * second.norm()))


def spearman(first: Tensor, second: Tensor) -> float:
    """Computes the correlation of two vectors' ranks. It is NaN if any value is."""
    return math.nan if (first + second).isnan().any() else pearson(_ranks(first), _ranks(second))


def perplexity(entropy: float) -> float:
    return math.inf if entropy > 700 else math.exp(entropy)  # exp would overflow.


def _ranks(values: Tensor) -> Tensor:
    """Ranks values from 1. Equal ones share the mean of their ranks."""
    _, inverse, ties = torch.unique(values, return_inverse=True, return_counts=True)
    ranks: Tensor = (ties.cumsum(0) - (ties.double() - 1) / 2)[inverse]
    return ranks
