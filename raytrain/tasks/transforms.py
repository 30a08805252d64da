"""Converts stored pixels to a model's input, and augments a whole slice at once, on its device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from raytrain.config.importing import bound
from raytrain.config.section import SettingError
from raytrain.config.tasks import CustomAugmentationSettings
from raytrain.data.images.cropping import MAX_ASPECT_RATIO
from raytrain.tasks.task import Slice

_LUMA = (0.299, 0.587, 0.114)


def as_input(pixels: Tensor) -> Tensor:
    """Converts bytes (batch, height, width, channels) to floats (batch, channels, height, width) from 0 to 1.

    A user's Dataset may give floats, which are not scaled.
    """
    images = pixels.permute(0, 3, 1, 2).float()
    return images if pixels.is_floating_point() else images / 255


def images_and_labels(rows: Slice, count: int | None = None) -> tuple[Tensor, Tensor]:
    """Returns a slice's images as a model's input, and its labels (batch,): all of them, or the first `count`."""
    return as_input(rows["image"][:count]), rows["label"][:count].long()


def crop_and_flip(pixels: Tensor, padding: int, flip: bool) -> Tensor:
    """Shifts each image by up to `padding` each way, filling with black, and mirrors half of them if asked."""
    if not padding and not flip:
        return pixels
    count, height, width, _ = pixels.shape
    device = pixels.device
    top, left = torch.randint(2 * padding + 1, (2, count, 1), device=device)
    rows = top + torch.arange(height, device=device)  # (batch, height)
    columns = left + torch.arange(width, device=device)  # (batch, width)
    if flip:
        columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    padded = F.pad(pixels, (0, 0, padding, padding, padding, padding))
    return padded[torch.arange(count, device=device)[:, None, None], rows[:, :, None], columns[:, None, :]]


def resized_crop(images: Tensor, min_area: float) -> Tensor:
    """Crops a random box of each image, stretched by up to 4:3, and resizes it to the image (Szegedy et al., 2015)."""
    area, stretch, *offsets = torch.rand(4, len(images), device=images.device)
    area = min_area + (1 - min_area) * area
    aspect = ((2 * stretch - 1) * math.log(MAX_ASPECT_RATIO)).exp()
    aspect = aspect.clamp(area, 1 / area)  # So that the box fits.
    sides = torch.stack([area * aspect, area / aspect], 1).sqrt()  # (batch, 2): shares of the width and the height
    centres = (2 * torch.stack(offsets, 1) - 1) * (1 - sides)
    with torch.autocast(images.device.type, enabled=False):
        grid = F.affine_grid(torch.cat([sides.diag_embed(), centres[..., None]], 2), list(images.shape), False)
        return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def color_jitter(images: Tensor, strength: float) -> Tensor:
    """Scales each image's brightness, contrast and saturation by random factors within `strength` of 1."""
    noise = 2 * torch.rand(3, len(images), 1, 1, 1, device=images.device) - 1
    brightness, contrast, saturation = 1 + strength * noise
    images = (images * brightness).clamp(0, 1)
    images = _grayscale(images).mean((1, 2, 3), keepdim=True).lerp(images, contrast).clamp(0, 1)
    return _grayscale(images).lerp(images, saturation).clamp(0, 1)


def mixup(inputs: Tensor, labels: Tensor, alpha: float) -> tuple[Tensor, Tensor, Tensor]:
    """Blends each input with its neighbour (Zhang et al., 2018). Also returns the neighbours' labels and shares."""
    concentration = torch.full((), float(alpha), device=inputs.device)
    shares = torch.distributions.Beta(concentration, concentration, validate_args=False).sample((len(inputs),))
    weights = shares.view(-1, *[1] * (inputs.ndim - 1)).to(inputs.dtype)
    return inputs.lerp(inputs.roll(1, 0), weights), labels.roll(1, 0), shares


def custom_augmentation(settings: CustomAugmentationSettings) -> Callable[[Tensor], Tensor]:
    try:
        return bound(settings, {})
    except SettingError as error:
        raise SettingError(f"augmentation.{error.key}", error.problem) from None


def _grayscale(images: Tensor) -> Tensor:
    if images.shape[1] != len(_LUMA):
        return images
    return _LUMA[0] * images[:, :1] + _LUMA[1] * images[:, 1:2] + _LUMA[2] * images[:, 2:]
