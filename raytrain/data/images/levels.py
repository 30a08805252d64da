"""Chooses which values of 16-bit and float images become black and white. One choice serves every image of a run."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raytrain.data.arrays import Array
from raytrain.data.images.schema import Levels
from raytrain.errors import InputError

SIXTEEN_BITS = (0.0, 65535.0)
_MIN_GREYS = 4


class ValueRange(NamedTuple):
    """This describes the values of one image that has more than 8 bits."""

    name: str
    low: float
    high: float
    contrast: float
    """Their range without the 2% at each end, where a sensor's dead pixels are."""
    white: float
    """The value of white, going by its type or its file."""
    fits_8_bits: bool
    can_stretch: bool = True

    @classmethod
    def of(cls, values: Array, white: float, name: str) -> "ValueRange":
        ordered = np.sort(values, axis=None).astype(np.float64)
        if not np.isfinite(ordered[[0, -1]]).all():
            raise InputError(f"{name} has pixels that are NaN or infinite. Fill them in, or remove it.")
        outliers = len(ordered) // 50
        greys = ordered * 255 / white
        fits = bool((abs(greys - np.rint(greys).clip(0, 255)) <= 1e-5 * greys).all())
        return cls(name, ordered[0], ordered[-1], ordered[-1 - outliers] - ordered[outliers], white, fits)


def choose_levels(images: Sequence[ValueRange], count: int, held_out: dict[float, str]) -> Levels | None:
    """Chooses from those `images` that have over 8 bits, out of `count`. None means that each type's range serves.

    `held_out` has the other splits' whites, each with an image. A dark array must not pass for one on a smaller scale.
    """
    whites = {image.white: image.name for image in images} | held_out
    if not images or (len(whites) == 1 and all(image.fits_8_bits for image in images)):
        return None
    if min(whites) == 1 < max(whites):
        raise InputError(f"{whites[1]} is on a scale of 0 to 1, and {whites[max(whites)]} is not. Save all on one.")
    low = float(min(image.low for image in images))
    high = float(max(image.high for image in images))
    levels = SIXTEEN_BITS if len(whites) > 1 else None
    span = max(whites)
    # Values outside their type's range, or within a small part of it, are stretched from black to white.
    if low < 0 or high > span or 0 < high - low < span / 4:
        if sum(image.can_stretch for image in images) < count:
            raise InputError(
                f"{images[0].name} has values that 8 bits would lose, and 8-bit images or 16-bit colour files cannot "
                "be stretched with it. Save all the images with 8 bits, as 16-bit grey, or in an .npz."
            )
        levels = (low, high)
        span = high - low
    varied = [image for image in images if image.contrast and not image.fits_8_bits]
    if varied and statistics.median(image.contrast for image in varied) * 255 < _MIN_GREYS * span:
        flattest = min(varied, key=lambda image: image.contrast)
        raise InputError(
            f"8 bits would flatten {flattest.name} and others like it, since the "
            f"values of all the images run from {low:g} to {high:g}. Clip them to the range that matters."
        )
    return levels
