"""Any image to upright 8-bit pixels of one shape. Training and `predict` both go through here."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from raytrain.data.images.schema import Shape
from raytrain.data.shards import Array
from raytrain.errors import InputError

MAX_PIXELS = 150_000_000
# Pillow cannot read HEIC. It still counts as an image, so that it is refused by name and not skipped.
SUFFIXES = tuple(f".{name}" for name in "png jpg jpeg jpe jfif gif bmp webp avif tif tiff ppm pgm heic heif".split())  # noqa: SIM905
# Named, because some of Pillow's other readers run outside programs.
_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "WEBP", "AVIF", "TIFF", "PPM")

Picture = Path | bytes | Array
"""A file, its bytes, or 8-bit pixels (height, width, channels)."""


def native_shape(picture: Picture, name: str) -> Shape:
    """Its upright size, and whether it is grey or in colour."""
    if isinstance(picture, np.ndarray):
        return Shape(picture.shape[0], picture.shape[1], 3 if picture.shape[2] > 2 else 1)
    with _opened(picture, name) as image:
        width, height = image.size
        # Pillow turns a TIFF itself.
        if image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
            width, height = height, width
        return Shape(height, width, 1 if _is_grey(image) else 3)


def to_pixels(picture: Picture, name: str, shape: Shape) -> Array:
    """Scales the image to cover the shape, and cuts off what sticks out on both sides."""
    if isinstance(picture, np.ndarray) and picture.shape == shape:
        return picture
    with _opened(picture, name) as original:
        image = _opaque(_eight_bit(ImageOps.exif_transpose(original))).convert("L" if shape.channels == 1 else "RGB")
        if image.size != (shape.width, shape.height):
            image = ImageOps.fit(image, (shape.width, shape.height), Image.Resampling.BICUBIC)
        return np.asarray(image).reshape(shape)


@contextlib.contextmanager
def _opened(picture: Picture, name: str) -> Iterator[Image.Image]:
    if isinstance(picture, np.ndarray):
        yield Image.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture)
        return
    too_large = InputError(f"{name} has over {MAX_PIXELS:,} pixels. Scale it down.")
    Image.init()
    formats = [each for each in _FORMATS if each in Image.OPEN]
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(io.BytesIO(picture) if isinstance(picture, bytes) else picture, formats=formats) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError) as error:
        reason = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"Cannot read the image {name}: {reason}. Save it as PNG or JPEG, or remove it.") from None


def _is_grey(image: Image.Image) -> bool:
    if image.mode in ("P", "PA"):
        colours = np.asarray(image.convert("RGB"))
        return bool((colours == colours[..., :1]).all())
    return Image.getmodebase(image.mode) == "L"


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would turn every 16-bit value above 255 white."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.asarray(image, np.float64) / (1 if image.mode == "F" else 65535)
    if not ((values >= 0) & (values <= 1)).all():
        raise ValueError("its values are neither 16-bit nor between 0 and 1")
    return Image.fromarray(np.rint(values * 255).astype(np.uint8))


def _opaque(image: Image.Image) -> Image.Image:
    """On white, as a viewer shows it."""
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
