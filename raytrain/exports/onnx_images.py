"""Scales and crops images as `to_pixels` does, in operations that ONNX has, for images of any size."""

import torch
from torch import Tensor

from raytrain.data.images.schema import ImageSchema


def fitted(images: Tensor, schema: ImageSchema) -> Tensor:
    """Maps images (batch, height, width, channels) to floats from 0 to 255 of the schema's shape.

    ONNX's own Resize cannot crop at a fraction of a pixel, so each pass is a product with Pillow's bicubic weights.
    """
    pixels = images.float()
    if schema.levels:
        black, white = schema.levels
        pixels = _as_bytes((pixels - black) * (255 / (white - black)))
    rows, columns = (torch.arange(size, dtype=torch.float32) for size in images.shape[1:3])
    height, width = rows[-1] + 1, columns[-1] + 1
    scale = (schema.crop or 1) * torch.minimum(height / schema.shape.height, width / schema.shape.width)
    planes = pixels.permute(0, 3, 1, 2)
    planes = _as_bytes(planes @ _weights(columns, width, scale, schema.shape.width).T)
    planes = _as_bytes(_weights(rows, height, scale, schema.shape.height) @ planes)
    return planes.permute(0, 2, 3, 1)


def _weights(positions: Tensor, length: Tensor, scale: Tensor, count: int) -> Tensor:
    """Returns each of `count` new pixels' share of each old one. They lie `scale` old ones apart, around the middle."""
    centres = length / 2 + (torch.arange(count) + 0.5 - count / 2) * scale
    distance = (positions + 0.5 - centres[:, None]).abs() / scale.clamp(min=1)
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = ((distance - 5) * distance + 8) * distance * -0.5 + 2
    weights = near.where(distance < 1, far) * (distance < 2)
    return weights / weights.sum(1, keepdim=True)


def _as_bytes(values: Tensor) -> Tensor:
    return (values + 0.5).floor().clamp(0, 255)
