"""Softmax regression on features that are not pixels: a table's columns, or the numbers in a Dataset's input."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.models import SoftmaxSettings
from raytrain.data.images.schema import ImageSchema
from raytrain.data.prepared.schema import Schema
from raytrain.data.tables.schema import TableSchema
from raytrain.models.softmax import SoftmaxRegression


def softmax_regression(
    settings: SoftmaxSettings, schema: Schema, class_count: int, feature_count: int = 0
) -> nn.Module:
    if isinstance(schema, ImageSchema):
        return SoftmaxRegression(settings, schema)
    if isinstance(schema, TableSchema):
        return TableRegression(schema)
    return FeatureRegression(feature_count, class_count)


class FeatureRegression(nn.Module):
    """A classifier with one linear layer on a Dataset's input, which the Dataset has normalised."""

    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.output = nn.Linear(feature_count, class_count)

    def forward(self, inputs: Tensor, /) -> Tensor:
        """Maps inputs (batch, ...) to logits (batch, classes)."""
        logits: Tensor = self.output(inputs.reshape(len(inputs), -1).to(self.output.weight.dtype))
        return logits


class TableRegression(nn.Module):
    """A classifier that is linear in a table's standardised numbers, and has a weight for each of its categories.

    A missing number counts as its column's mean.
    """

    mean: Tensor
    scale: Tensor
    coded: Tensor
    offsets: Tensor

    def __init__(self, schema: TableSchema) -> None:
        super().__init__()
        sizes = [len(schema.columns[column].get("categories", ())) for column in schema.features()]
        statistics = schema.statistics or {"mean": [0.0] * len(sizes), "deviation": [1.0] * len(sizes)}
        # A code is no quantity, so it reaches the linear layer as 0.
        scales = [0.0 if size else 1 / (std or 1) for size, std in zip(sizes, statistics["deviation"], strict=True)]
        coded = [index for index, size in enumerate(sizes) if size]
        starts = list(itertools.accumulate(sizes, initial=0))
        self.register_buffer("mean", torch.tensor(statistics["mean"]))
        self.register_buffer("scale", torch.tensor(scales))
        self.register_buffer("coded", torch.tensor(coded, dtype=torch.int64), persistent=False)
        self.register_buffer("offsets", torch.tensor(starts)[coded], persistent=False)
        self.output = nn.Linear(len(sizes), len(schema.classes))
        self.categories = nn.Parameter(torch.zeros(sum(sizes), len(schema.classes))) if coded else None

    def forward(self, columns: Tensor, /) -> Tensor:
        """Maps the table's inputs, side by side as (batch, features), to logits (batch, classes)."""
        features = columns.reshape(len(columns), -1)
        logits: Tensor = self.output(((features - self.mean) * self.scale).nan_to_num(0, 0, 0))
        if self.categories is None:
            return logits
        return logits + F.embedding(features[:, self.coded].long() + self.offsets, self.categories).sum(1)
