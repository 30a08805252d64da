"""Softmax regression."""

import math

from torch import Tensor, nn

from raytrain.config.models import SoftmaxSettings
from raytrain.data.images.schema import ImageSchema
from raytrain.models.layers import Normalize


class SoftmaxRegression(nn.Module):
    """A classifier with one linear layer on the normalised pixels."""

    def __init__(self, settings: SoftmaxSettings, schema: ImageSchema) -> None:
        super().__init__()
        self.normalize = Normalize(schema)
        self.output = nn.Linear(math.prod(schema.shape), len(schema.classes))

    def forward(self, images: Tensor) -> Tensor:
        """Maps images (batch, channels, height, width) to logits (batch, classes)."""
        logits: Tensor = self.output(self.normalize(images).flatten(1))
        return logits
