"""Stored pixels to a model's input, and augmentation of a whole slice at once, on its device."""

import torch
from torch import Tensor
from torch.nn import functional as F


def as_input(pixels: Tensor) -> Tensor:
    """Bytes (rows, height, width, channels) to floats (rows, channels, height, width) from 0 to 1."""
    return pixels.permute(0, 3, 1, 2).float() / 255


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
