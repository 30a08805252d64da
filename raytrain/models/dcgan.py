"""DCGAN-style networks (Radford, Metz and Chintala, 2016) for images of any size. Images run from 0 to 1."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.models import DcganSettings
from raytrain.data.images.schema import ImageSchema
from raytrain.models.layers import BatchNorm

_LARGEST_GRID = 7


class Dcgan(nn.Module):
    def __init__(self, settings: DcganSettings, schema: ImageSchema) -> None:
        super().__init__()
        self.latent, self.conditional = settings.latent, settings.conditional
        layout = _Layout(settings, schema)
        self.generator = Generator(layout, settings.latent)
        self.discriminator = Reader(layout, 1, settings.norm or "none")
        self.encoder = Reader(layout, 2 * settings.latent, "batch") if settings.encoder else None

    def forward(self, noise: Tensor, labels: Tensor | None = None) -> Tensor:
        """Images (rows, channels, height, width) for noise (rows, latent) and, if conditional, classes (rows,)."""
        images: Tensor = self.generator(noise, labels)
        return images


class _Layout:
    """The image is halved until it is a small grid. One whose sides do not halve evenly is cut from a larger one."""

    def __init__(self, settings: DcganSettings, schema: ImageSchema) -> None:
        self.height, self.width, self.channels = schema.shape
        self.classes = len(schema.classes) if settings.conditional else 0
        halvings = max(1, math.ceil(math.log2(max(self.height, self.width) / _LARGEST_GRID)))
        self.widths = [settings.width * 2 ** min(level, 3) for level in range(halvings)]
        self.grid = -(-self.height // 2**halvings), -(-self.width // 2**halvings)
        self.features = self.widths[-1] * math.prod(self.grid)
        self.margin = (0, -self.width % 2**halvings, 0, -self.height % 2**halvings)


class Generator(nn.Module):
    def __init__(self, layout: _Layout, latent: int) -> None:
        super().__init__()
        self._layout = layout
        self.project = _normal(nn.Linear(latent, layout.features, bias=False))
        # With as much variance as the projected noise, so that the class is heard from the first step.
        self.classes = _normal(nn.Embedding(layout.classes, layout.features), latent) if layout.classes else None
        self.layers = nn.Sequential()
        widths = layout.widths[::-1]
        for inputs, outputs in zip(widths, [*widths[1:], layout.channels], strict=True):
            self.layers.extend(
                [BatchNorm(inputs), nn.ReLU(True), _normal(nn.ConvTranspose2d(inputs, outputs, 4, 2, 1))]
            )

    def forward(self, noise: Tensor, labels: Tensor | None) -> Tensor:
        grid = self.project(noise) + (self.classes(labels) if self.classes else 0)
        maps = grid.view(len(noise), *self._layout.grid, -1).permute(0, 3, 1, 2)
        images: Tensor = (self.layers(maps)[:, :, : self._layout.height, : self._layout.width].tanh() + 1) / 2
        return images


class Reader(nn.Module):
    """From an image to a few numbers: a discriminator's score, or an encoder's mean and log-variance."""

    def __init__(self, layout: _Layout, outputs: int, norm: str) -> None:
        super().__init__()
        self._margin, self._outputs = layout.margin, outputs

        def normed(layer: nn.Module) -> nn.Module:
            return nn.utils.parametrizations.spectral_norm(_normal(layer)) if norm == "spectral" else _normal(layer)

        self.layers = nn.Sequential()
        for level, (inputs, width) in enumerate(zip([layout.channels, *layout.widths], layout.widths, strict=False)):
            self.layers.append(normed(nn.Conv2d(inputs, width, 4, 2, 1)))
            self.layers.extend([*([BatchNorm(width)] if norm == "batch" and level else []), nn.LeakyReLU(0.2)])
        # The convolutions see only patches. Without this layer, a generator learns strokes and not shapes.
        hidden = 2 * layout.widths[-1]
        self.whole = nn.Sequential(normed(nn.Linear(layout.features, hidden)), nn.LeakyReLU(0.2))
        self.output = normed(nn.Linear(hidden, outputs))
        # The class adds a linear function of its own (Miyato and Koyama, 2018).
        self.classes = normed(nn.Linear(hidden, layout.classes * outputs, False)) if layout.classes else None

    def features(self, images: Tensor) -> Tensor:
        maps: Tensor = self.layers(F.pad(2 * images - 1, self._margin))
        return maps.permute(0, 2, 3, 1).flatten(1)

    def forward(self, images: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor]:
        """Its outputs (rows, outputs), and the last convolution's features (rows, features)."""
        features = self.features(images)
        whole = self.whole(features)
        outputs = self.output(whole)
        if self.classes:
            by_class = self.classes(whole).unflatten(1, (-1, self._outputs))
            outputs = outputs + by_class[torch.arange(len(images), device=images.device), labels]
        return outputs, features


def _normal(layer: nn.Module, terms: int = 1) -> nn.Module:
    nn.init.normal_(layer.get_parameter("weight"), std=0.02 * math.sqrt(terms))
    return layer
