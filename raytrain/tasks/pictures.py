"""Pictures that tasks keep after an evaluation."""

from collections.abc import Sequence

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn import functional as F

_SMALLEST_TILE = 56
_GRID_COLUMNS = 8
_CELL, _GAP = 40, 8
_LONGEST_NAME = 24


def as_picture(sample: Image.Image | Tensor, plain: bool = False) -> Image.Image:
    """With `plain`, one image is left at its size, without a frame."""
    if isinstance(sample, Image.Image):
        return sample
    images = sample.reshape(*[1] * (4 - sample.ndim), *sample.shape)
    if plain:
        return Image.fromarray(_bytes(images)[0].permute(1, 2, 0).squeeze(2).numpy())
    return image_grid(images, min(len(images), _GRID_COLUMNS))


def image_grid(images: Tensor, columns: int) -> Image.Image:
    """Images (count, channels, height, width) from 0 to 1, enlarged if small, with grey lines between."""
    scale = -(-_SMALLEST_TILE // max(images.shape[2:]))
    tiles = _bytes(images).repeat_interleave(scale, 2).repeat_interleave(scale, 3)
    tiles = F.pad(tiles, (1, 1, 1, 1, 0, 0, 0, -len(tiles) % columns), value=128)
    sheet = tiles.unflatten(0, (-1, columns)).permute(0, 3, 1, 4, 2).flatten(0, 1).flatten(1, 2)
    return Image.fromarray(sheet.squeeze(2).numpy())


def confusion_picture(confusion: Tensor, classes: Sequence[str]) -> Image.Image:
    """A row for each true class and a column for each prediction, shaded by the share of the row."""
    shares = confusion / confusion.sum(1, keepdim=True).clamp(min=1)
    shades = (255 - shares[..., None] * torch.tensor([235, 175, 95])).round().to(torch.uint8)
    cell = max(1, min(_CELL, 1600 // len(classes)))
    matrix = Image.fromarray(shades.numpy()).resize((cell * len(classes),) * 2, Image.Resampling.NEAREST)
    if cell < 12:
        return matrix
    font = ImageFont.load_default(12)
    # Pillow's own font has only ASCII. The table beside the picture has every name, in this order.
    names = [name[:_LONGEST_NAME] if name.isascii() else f"#{index + 1}" for index, name in enumerate(classes)]
    margin = int(max(map(font.getlength, names))) + 2 * _GAP + 20
    strips = []
    for title, anchor, x, title_x in (("true", "rm", margin - _GAP, 0), ("predicted", "lm", _GAP, margin - 20)):
        strip = Image.new("RGB", (margin, matrix.height), "white")
        for index, name in enumerate(names):
            ImageDraw.Draw(strip).text((x, (index + 0.5) * cell), name, "black", font, anchor)
        heading = Image.new("RGB", (matrix.height, 20), "white")
        ImageDraw.Draw(heading).text((matrix.height / 2, 10), title, "grey", font, "mm")
        strip.paste(heading.rotate(-90 if title_x else 90, expand=True), (title_x, 0))
        strips.append(strip)
    for row, column in confusion.nonzero().tolist() if cell == _CELL else ():
        ink = "white" if shares[row, column] > 0.5 else "black"
        centre = (column + 0.5) * cell, (row + 0.5) * cell
        ImageDraw.Draw(matrix).text(centre, str(int(confusion[row, column])), ink, font, "mm")
    page = Image.new("RGB", (margin + matrix.width + _GAP,) * 2, "white")
    page.paste(matrix, (margin, margin))
    page.paste(strips[0], (0, margin))
    page.paste(strips[1].rotate(90, expand=True), (margin, 0))
    return page


def _bytes(images: Tensor) -> Tensor:
    return (images.detach().float().cpu().nan_to_num().clamp(0, 1) * 255).round().to(torch.uint8)
