"""Stored pixels to a model's input, and augmentation of a whole slice at once, on its device."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from raytrain.config.importing import construct, implementation, require_fit
from raytrain.config.section import SettingError
from raytrain.config.tasks import CustomAugmentationSettings

_WIDEST_ASPECT = 4 / 3
_LUMA = 0.299, 0.587, 0.114


def as_input(pixels: Tensor) -> Tensor:
    """Bytes (rows, height, width, channels) to floats (rows, channels, height, width) from 0 to 1.

    A user's Dataset may give floats, which stay as they are.
    """
    images = pixels.permute(0, 3, 1, 2).float()
    return images if pixels.is_floating_point() else images / 255


def crop_and_flip(pixels: Tensor, padding: int, flip: bool) -> Tensor:
    """Shifts each image by up to `padding` each way, filling with black, and mirrors half if asked."""
    if not padding and not flip:
        return pixels
    count, height, width, _ = pixels.shape
    each, down, across = (torch.arange(length, device=pixels.device) for length in (count, height, width))
    top, left = torch.randint(2 * padding + 1, (2, count, 1), device=pixels.device)
    rows, columns = top + down, left + across  # (count, height), (count, width)
    if flip:
        columns = torch.where(torch.rand(count, 1, device=pixels.device) < 0.5, columns.flip(1), columns)
    padded = F.pad(pixels, (0, 0, padding, padding, padding, padding))
    return padded[each[:, None, None], rows[:, :, None], columns[:, None, :]]


def resized_crop(images: Tensor, least_area: float) -> Tensor:
    """A random part of each image, stretched by up to 4:3, at the image's size (Szegedy et al., 2015)."""
    area, stretch, *places = torch.rand(4, len(images), device=images.device)
    area, aspect = least_area + (1 - least_area) * area, ((2 * stretch - 1) * math.log(_WIDEST_ASPECT)).exp()
    aspect = aspect.clamp(area, 1 / area)  # So that it fits.
    sides = torch.stack([area * aspect, area / aspect], 1).sqrt()  # (rows, 2): shares of the width and the height
    centres = (2 * torch.stack(places, 1) - 1) * (1 - sides)
    with torch.autocast(images.device.type, enabled=False):
        grid = F.affine_grid(torch.cat([sides.diag_embed(), centres[..., None]], 2), list(images.shape), False)
        return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def color_jitter(images: Tensor, strength: float) -> Tensor:
    brightness, contrast, saturation = 1 + strength * (
        2 * torch.rand(3, len(images), 1, 1, 1, device=images.device) - 1
    )
    images = (images * brightness).clamp(0, 1)
    images = _grey(images).mean((1, 2, 3), keepdim=True).lerp(images, contrast).clamp(0, 1)
    return _grey(images).lerp(images, saturation).clamp(0, 1)


def mixup(images: Tensor, labels: Tensor, alpha: float) -> tuple[Tensor, Tensor, Tensor]:
    """Blends each image with its neighbour (Zhang et al., 2018). Also gives the second labels, and their shares."""
    concentration = torch.full((), float(alpha), device=images.device)
    shares = torch.distributions.Beta(concentration, concentration, validate_args=False).sample((len(images),))
    return images.lerp(images.roll(1, 0), shares.view(-1, 1, 1, 1)), labels.roll(1, 0), shares


def own_augmentation(settings: CustomAugmentationSettings) -> Callable[[Tensor], Tensor]:
    try:
        if isinstance(own := implementation(settings), type):
            built: Callable[[Tensor], Tensor] = construct(settings, offered={})
            return built
        require_fit(own, settings.kind, (None,), settings.args)
    except SettingError as error:
        raise SettingError(f"augmentation.{error.key}", error.problem) from None
    return functools.partial(own, **settings.arguments())


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] != len(_LUMA):
        return images
    return _LUMA[0] * images[:, :1] + _LUMA[1] * images[:, 1:2] + _LUMA[2] * images[:, 2:]
