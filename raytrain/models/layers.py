"""Layers that several image models use."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.data.images.schema import ImageSchema


class Normalize(nn.Module):
    """Part of the model, so that its input, and any attack on it, is in raw pixels from 0 to 1."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, schema: ImageSchema) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(schema.mean).view(-1, 1, 1))
        self.register_buffer("deviation", torch.tensor([each or 1.0 for each in schema.deviation]).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.deviation


class BatchNorm(nn.BatchNorm2d):
    """A slice may be one row of 1×1 maps. That has no statistics of its own, so it uses the running ones."""

    def forward(self, maps: Tensor) -> Tensor:
        if maps.numel() == self.num_features:
            assert self.running_mean is not None
            assert self.running_var is not None
            mean, variance = self.running_mean.clone(), self.running_var.clone()
            return F.batch_norm(maps, mean, variance, self.weight, self.bias, eps=self.eps)
        return super().forward(maps)


def convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    """One that a norm follows or precedes, initialised as by He et al. (2015)."""
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight)
    return layer


def pooled(maps: Tensor) -> Tensor:
    """Each channel's mean. Taken this way, its gradient is channels-last, as the maps are."""
    return maps.movedim(1, 3).mean((1, 2))
