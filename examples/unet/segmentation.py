"""A lab's model, data and loss, in plain PyTorch. plain.py and port.py both use this file as it is."""

import random

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Discs(torch.utils.data.Dataset[tuple[Tensor, Tensor]]):
    """Noisy pictures of a disc and a square that are equally bright. The mask marks the disc."""

    def __init__(self, split: str, size: int = 32) -> None:
        self.augment = split == "train"
        self.shapes = np.random.default_rng(len(split)).uniform(6, size - 6, (512 if self.augment else 64, 4))
        self.grid = np.mgrid[:size, :size]

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        to_disc, to_square = (self.grid - centre[:, None, None] for centre in self.shapes[index].reshape(2, 2))
        disc = np.hypot(*to_disc) < 5
        square = np.abs(to_square).max(0) < 4
        pair = torch.tensor(np.stack([disc | square, disc]), dtype=torch.float32)
        if self.augment:
            pair = pair.rot90(random.randrange(4), (1, 2))
            pair[0] *= np.random.uniform(0.6, 1.2)
        return pair[:1] + 0.2 * torch.randn_like(pair[:1]), pair[1:]


class UNet(nn.Module):
    """Maps images (batch, 1, height, width) to a logit for each pixel, through three levels with skip connections."""

    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.down = nn.ModuleList([_block(1, width), _block(width, 2 * width), _block(2 * width, 4 * width)])
        self.up = nn.ModuleList([_block(6 * width, 2 * width), _block(3 * width, width)])
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        skips = [self.down[0](images)]
        for block in self.down[1:]:
            skips.append(block(F.max_pool2d(skips[-1], 2)))
        maps = skips.pop()
        for block in self.up:
            maps = block(torch.cat([F.interpolate(maps, scale_factor=2), skips.pop()], 1))
        return self.head(maps)


def dice(shares: Tensor, masks: Tensor) -> Tensor:
    overlap = (shares * masks).sum((1, 2, 3))
    both = (shares + masks).sum((1, 2, 3))
    return ((2 * overlap + 1) / (both + 1)).mean()


def segmentation_loss(logits: Tensor, masks: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, masks) + 1 - dice(logits.sigmoid(), masks)


def _block(inputs: int, outputs: int) -> nn.Module:
    layers = nn.Sequential()
    for channels in (inputs, outputs):
        layers.extend([nn.Conv2d(channels, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()])
    return layers
