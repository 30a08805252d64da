"""Layers that several image models use."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.data.images.schema import ImageSchema


class Normalize(nn.Module):
    """Standardises each channel with the training set's mean and standard deviation.

    It is part of the model, so that the model's input, and any attack on it, is in raw pixels from 0 to 1.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, schema: ImageSchema) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(schema.mean).view(-1, 1, 1))
        self.register_buffer("deviation", torch.tensor([std or 1.0 for std in schema.deviation]).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.deviation


class BatchNorm(nn.BatchNorm2d):
    """A BatchNorm2d that falls back on its running statistics for one row of 1×1 maps, which has none of its own."""

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() == self.num_features:
            assert self.running_mean is not None
            assert self.running_var is not None
            mean = self.running_mean.clone()
            variance = self.running_var.clone()
            return F.batch_norm(x, mean, variance, self.weight, self.bias, eps=self.eps)
        return super().forward(x)


def convolution(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Conv2d:
    """Builds a convolution for use beside a norm: padded, without a bias, and initialised as by He et al. (2015)."""
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight)
    return layer


def global_average_pool(x: Tensor) -> Tensor:
    """Averages (batch, channels, height, width) to (batch, channels), in a way whose gradient is channels-last."""
    return x.movedim(1, 3).mean((1, 2))
