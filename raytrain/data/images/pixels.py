"""Decodes any image to upright 8-bit pixels of one shape. Training and `predict` both go through here."""

import contextlib
import io
import re
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from raytrain.data.arrays import Array
from raytrain.data.images.levels import SIXTEEN_BITS, ValueRange
from raytrain.data.images.schema import Levels, Shape
from raytrain.errors import InputError

MAX_PIXELS = 150_000_000
# Pillow cannot read HEIC. It still counts as an image, so that it is refused by name and not skipped.
SUFFIXES = tuple(f".{name}" for name in "png jpg jpeg jpe jfif gif bmp webp avif tif tiff ppm pgm heic heif".split())  # noqa: SIM905
# Named, because some of Pillow's other readers run outside programs.
_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "WEBP", "AVIF", "TIFF", "PPM")
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, TypeError, OverflowError, struct.error)
# By the first letter of Pillow's mode, for the modes with over 8 bits.
_WHITE = {"F": 1, "I": 65535}
# By the EXIF orientation.
_TURNS: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Picture = Path | bytes | Array
"""A file, its bytes, or pixels (height, width, channels)."""


def measure(picture: Picture, name: str, white: float = 255) -> tuple[Shape, ValueRange | None]:
    """Returns an image's upright shape, and its range of values if it has over 8 bits. `white` is for an array."""
    if isinstance(picture, np.ndarray):
        shape = Shape(picture.shape[0], picture.shape[1], 3 if picture.shape[2] > 2 else 1)
        return shape, None if picture.dtype == np.uint8 else ValueRange.of(picture, white, name)
    with _opened(picture, name) as image:
        values = _value_range(image, name)
        width, height = image.size[::-1] if _orientation(image) in (5, 6, 7, 8) else image.size
        return Shape(height, width, 1 if is_grey(image) else 3), values


def to_pixels(
    picture: Picture,
    name: str,
    shape: Shape,
    levels: Levels | None = None,
    white: float = 255,
    crop: float | None = None,
) -> Array:
    """Scales the image to cover the shape, and cuts off what sticks out on both sides.

    `levels` and `crop` are the schema's.
    """
    if isinstance(picture, np.ndarray) and picture.dtype != np.uint8:
        return to_pixels(_eight_bit(picture, levels, white, name), name, shape, crop=crop)
    if isinstance(picture, np.ndarray) and picture.shape == shape and not levels and not crop:
        return picture
    with _opened(picture, name) as image:
        image = _turned(image)
        if is_deep(image):
            image = Image.fromarray(_eight_bit(np.asarray(image), levels, _WHITE[image.mode[0]], name))
        elif levels and levels != SIXTEEN_BITS:
            raise InputError(
                f"{name} is read with 8 bits, and the training images have values from {levels[0]:g} to {levels[1]:g}. "
                "Save it as they are."
            )
        image = in_channels(image, shape.channels)
        if image.size != (shape.width, shape.height) or crop:
            image = ImageOps.fit(image, (shape.width, shape.height), Image.Resampling.BICUBIC, (1 - (crop or 1)) / 2)
        return np.asarray(image).reshape(shape)


def upright(picture: Picture, name: str, smallest: bool = False) -> Image.Image:
    """Decodes an image at its own size. `smallest` lets a JPEG shrink, which is quicker and meets the same damage."""
    with _opened(picture, name) as image:
        if smallest:
            image.draft(None, (1, 1))
        return _turned(image)


def in_channels(image: Image.Image, channels: int) -> Image.Image:
    mode = "L" if channels == 1 else "RGB"
    image = _opaque(image)
    return image if image.mode == mode else image.convert(mode)


def is_deep(image: Image.Image) -> bool:
    return image.mode[0] in _WHITE


def _turned(image: Image.Image) -> Image.Image:
    image.load()
    turn = _TURNS.get(_orientation(image))
    return image if turn is None else image.transpose(turn)


@contextlib.contextmanager
def _opened(picture: Picture, name: str) -> Iterator[Image.Image]:
    """Opens a picture with Pillow. Any failure to decode it within the block becomes an error that names it."""
    if isinstance(picture, np.ndarray):
        yield Image.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture)
        return
    too_large = f"{name} has over {MAX_PIXELS:,} pixels. Scale it down."
    Image.init()
    formats = [form for form in _FORMATS if form in Image.OPEN]
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(io.BytesIO(picture) if isinstance(picture, bytes) else picture, formats=formats) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise InputError(too_large)
            yield image
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    except MemoryError:
        raise InputError(f"{name} is too large for this machine's memory. Scale it down.") from None
    except _DAMAGE as error:
        reason = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"Cannot read the image {name}: {reason}. Save it as PNG or JPEG, or remove it.") from None


def is_grey(image: Image.Image) -> bool:
    if image.mode in ("P", "PA"):
        colours = np.asarray(image.convert("RGB"))
        return bool((colours == colours[..., :1]).all())
    return Image.getmodebase(image.mode) == "L"


def _value_range(image: Image.Image, name: str) -> ValueRange | None:
    if is_deep(image):
        return ValueRange.of(np.asarray(image), _WHITE[image.mode[0]], name)
    if not any(re.search(r";16[BLN]|, 65535\)", str(tile.args)) for tile in getattr(image, "tile", ())):
        return None
    # Of 16-bit colour, Pillow keeps only the upper 8 bits.
    upper = ValueRange.of(np.asarray(image.convert("RGB")) * np.uint16(256), 65535, name)
    return upper._replace(high=upper.high + 255, contrast=upper.contrast + 255, fits_8_bits=False, can_stretch=False)


def _orientation(image: Image.Image) -> object:
    """The EXIF orientation that is still to be applied. Pillow applies a TIFF's as it reads the file.

    Its own `exif_transpose` writes every tag back, and fails on odd ones.
    """
    with contextlib.suppress(*_DAMAGE):
        return None if image.format == "TIFF" else image.getexif().get(ExifTags.Base.Orientation)
    return None


def _eight_bit(values: Array, levels: Levels | None, white: float, name: str) -> Array:
    """Scales values to 8 bits. Pillow's own conversion would turn every 16-bit value above 255 white."""
    is_valid = np.isfinite(values) if levels else (values >= 0) & (values <= white)
    if not is_valid.all():
        raise InputError(f"{name} has values that are not between 0 and {white:g}. Save it as the training images are.")
    black, white = levels or (0, white)
    greys: Array = np.rint((values.astype(np.result_type(values, np.float32)) - black) * (255 / (white - black)))
    return greys.clip(0, 255).astype(np.uint8)


def _opaque(image: Image.Image) -> Image.Image:
    """Puts a transparent image on white, as a viewer shows it."""
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
