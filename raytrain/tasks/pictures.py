"""Draws the grids of images and the confusion matrices that tasks keep after an evaluation."""

import io
import math
from collections.abc import Sequence

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn import functional as F

_MIN_TILE_PIXELS = 56
_GRID_COLUMNS = 8
_CELL_PIXELS = 40
_GAP_PIXELS = 8
_TITLE_PIXELS = 20
_FONT_SIZE = 12
_MAX_NAME_LENGTH = 24


def as_picture(sample: Image.Image | Tensor) -> Image.Image:
    """Turns a task's sample into one PIL image. A tensor of images becomes a grid."""
    if isinstance(sample, Image.Image):
        return sample
    images = sample.reshape(*[1] * (4 - sample.ndim), *sample.shape)
    return image_grid(images, min(len(images), _GRID_COLUMNS))


def to_pil_image(image: Tensor) -> Image.Image:
    """Converts one image (channels, height, width) from 0 to 1."""
    return Image.fromarray(_to_uint8(image).permute(1, 2, 0).squeeze(2).numpy())


def png_bytes(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def image_grid(images: Tensor, columns: int) -> Image.Image:
    """Tiles images (count, channels, height, width) from 0 to 1, enlarged if small, with grey lines between."""
    scale = math.ceil(_MIN_TILE_PIXELS / max(images.shape[2:]))
    tiles = _to_uint8(images).repeat_interleave(scale, 2).repeat_interleave(scale, 3)
    tiles = F.pad(tiles, (1, 1, 1, 1, 0, 0, 0, -len(tiles) % columns), value=128)
    tiles = tiles.unflatten(0, (-1, columns)).permute(0, 3, 1, 4, 2)  # (rows, height, columns, width, channels)
    return Image.fromarray(tiles.flatten(0, 1).flatten(1, 2).squeeze(2).numpy())


def confusion_picture(confusion: Tensor, classes: Sequence[str]) -> Image.Image:
    """Draws a confusion matrix (true, predicted), with each cell shaded by its share of the row."""
    shares = confusion / confusion.sum(1, keepdim=True).clamp(min=1)
    shades = (255 - shares[..., None] * torch.tensor([235, 175, 95])).round().to(torch.uint8)
    cell = max(1, min(_CELL_PIXELS, 1600 // len(classes)))
    side = cell * len(classes)
    matrix = Image.fromarray(shades.numpy()).resize((side, side), Image.Resampling.NEAREST)
    if cell < _FONT_SIZE:
        return matrix
    font = ImageFont.load_default(_FONT_SIZE)
    if cell == _CELL_PIXELS:
        for row, column in confusion.nonzero().tolist():
            colour = "white" if shares[row, column] > 0.5 else "black"
            centre = ((column + 0.5) * cell, (row + 0.5) * cell)
            ImageDraw.Draw(matrix).text(centre, str(int(confusion[row, column])), colour, font, "mm")

    # Pillow's own font has only ASCII. The table beside the picture has every name, in this order.
    names = [name[:_MAX_NAME_LENGTH] if name.isascii() else f"#{index + 1}" for index, name in enumerate(classes)]
    margin = int(max(map(font.getlength, names))) + 2 * _GAP_PIXELS + _TITLE_PIXELS

    def tick_labels(x: int, anchor: str) -> Image.Image:
        strip = Image.new("RGB", (margin, side), "white")
        for index, name in enumerate(names):
            ImageDraw.Draw(strip).text((x, (index + 0.5) * cell), name, "black", font, anchor)
        return strip

    def title(text: str) -> Image.Image:
        strip = Image.new("RGB", (side, _TITLE_PIXELS), "white")
        ImageDraw.Draw(strip).text((side / 2, _TITLE_PIXELS / 2), text, "grey", font, "mm")
        return strip

    page = Image.new("RGB", (margin + side + _GAP_PIXELS,) * 2, "white")
    page.paste(matrix, (margin, margin))
    page.paste(tick_labels(margin - _GAP_PIXELS, "rm"), (0, margin))
    page.paste(title("true").rotate(90, expand=True), (0, margin))
    page.paste(tick_labels(_GAP_PIXELS, "lm").rotate(90, expand=True), (margin, 0))
    page.paste(title("predicted"), (margin, 0))
    return page


def _to_uint8(images: Tensor) -> Tensor:
    return (images.detach().float().cpu().nan_to_num().clamp(0, 1) * 255).round().to(torch.uint8)
