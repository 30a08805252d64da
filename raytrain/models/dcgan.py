"""DCGAN-style networks (Radford, Metz and Chintala, 2016) for images of any size. Images run from 0 to 1."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm

from raytrain.config.models import DcganSettings
from raytrain.data.images.schema import ImageSchema
from raytrain.models.layers import BatchNorm

_LARGEST_GRID = 7


class Dcgan(nn.Module):
    """Holds the networks of a GAN: a generator, a discriminator, and for VAE-GAN an encoder."""

    def __init__(self, settings: DcganSettings, schema: ImageSchema) -> None:
        super().__init__()
        self.latent = settings.latent
        self.conditional = settings.conditional
        layout = _Layout(settings, schema)
        self.generator = Generator(layout, settings.latent)
        self.discriminator = Encoder(layout, 1, settings.norm or "none")
        self.encoder = Encoder(layout, 2 * settings.latent, "batch") if settings.encoder else None

    def forward(self, noise: Tensor, labels: Tensor | None = None) -> Tensor:
        """Maps noise (batch, latent) and optional labels (batch,) to images (batch, channels, height, width)."""
        images: Tensor = self.generator(noise, labels)
        return images


class _Layout:
    """The sizes that the networks share, found by halving the image until it is a small grid.

    An image whose sides do not halve evenly is padded on the way in, and cropped on the way out.
    """

    def __init__(self, settings: DcganSettings, schema: ImageSchema) -> None:
        self.height, self.width, self.channels = schema.shape
        self.classes = len(schema.classes) if settings.conditional else 0
        halvings = max(1, math.ceil(math.log2(max(self.height, self.width) / _LARGEST_GRID)))
        stride = 2**halvings
        self.widths = [settings.width * 2 ** min(level, 3) for level in range(halvings)]
        self.grid = (math.ceil(self.height / stride), math.ceil(self.width / stride))
        self.features = self.widths[-1] * math.prod(self.grid)
        self.padding = (0, -self.width % stride, 0, -self.height % stride)


class Generator(nn.Module):
    """Projects noise to a small grid, and upsamples it to an image with transposed convolutions."""

    def __init__(self, layout: _Layout, latent: int) -> None:
        super().__init__()
        self._layout = layout
        self.project = _init_normal(nn.Linear(latent, layout.features, bias=False))
        # With as much variance as the projected noise, so that the class matters from the first step.
        self.classes = _init_normal(nn.Embedding(layout.classes, layout.features), latent) if layout.classes else None
        self.layers = nn.Sequential()
        for in_channels, out_channels in pairwise([*reversed(layout.widths), layout.channels]):
            upsample = _init_normal(nn.ConvTranspose2d(in_channels, out_channels, 4, 2, 1))
            self.layers.extend([BatchNorm(in_channels), nn.ReLU(True), upsample])

    def forward(self, noise: Tensor, labels: Tensor | None) -> Tensor:
        grid = self.project(noise) + (self.classes(labels) if self.classes else 0)  # (batch, features)
        grid = grid.view(len(noise), *self._layout.grid, -1).permute(0, 3, 1, 2)  # (batch, channels, *grid)
        images: Tensor = self.layers(grid)[:, :, : self._layout.height, : self._layout.width]
        return (images.tanh() + 1) / 2


class Encoder(nn.Module):
    """Maps an image to a few numbers: the discriminator's score, or a VAE's mean and log-variance."""

    def __init__(self, layout: _Layout, out_features: int, norm: str) -> None:
        super().__init__()
        self._padding = layout.padding
        self._out_features = out_features

        def init(layer: nn.Module) -> nn.Module:
            _init_normal(layer)
            return spectral_norm(layer) if norm == "spectral" else layer

        self.layers = nn.Sequential()
        for level, (in_channels, out_channels) in enumerate(pairwise([layout.channels, *layout.widths])):
            self.layers.append(init(nn.Conv2d(in_channels, out_channels, 4, 2, 1)))
            if norm == "batch" and level > 0:
                self.layers.append(BatchNorm(out_channels))
            self.layers.append(nn.LeakyReLU(0.2))
        # The convolutions see only patches. Without a layer on the whole image, a generator learns strokes, not shapes.
        hidden = 2 * layout.widths[-1]
        self.whole = nn.Sequential(init(nn.Linear(layout.features, hidden)), nn.LeakyReLU(0.2))
        self.output = init(nn.Linear(hidden, out_features))
        # Each class adds a linear function of its own, as in the projection discriminator (Miyato and Koyama, 2018).
        self.classes = init(nn.Linear(hidden, layout.classes * out_features, bias=False)) if layout.classes else None

    def features(self, images: Tensor) -> Tensor:
        """Returns the last convolution's output, flattened to (batch, features)."""
        maps: Tensor = self.layers(F.pad(2 * images - 1, self._padding))
        return maps.permute(0, 2, 3, 1).flatten(1)

    def forward(self, images: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor]:
        """Maps images (batch, channels, height, width) to outputs (batch, out_features), and also gives `features`."""
        features = self.features(images)
        hidden = self.whole(features)
        outputs = self.output(hidden)
        if self.classes:
            by_class = self.classes(hidden).unflatten(1, (-1, self._out_features))  # (batch, classes, out_features)
            outputs = outputs + by_class[torch.arange(len(images), device=images.device), labels]
        return outputs, features


def _init_normal(layer: nn.Module, variance_scale: int = 1) -> nn.Module:
    nn.init.normal_(layer.get_parameter("weight"), std=0.02 * math.sqrt(variance_scale))
    return layer
