"""Which values of 16-bit and float images become black and white. One choice serves every image of a run."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from raytrain.data.images.schema import Levels
from raytrain.data.prepared.shards import Array
from raytrain.errors import InputError

SIXTEEN_BITS = (0.0, 65535.0)
_FEWEST_GREYS = 4


class Depth(NamedTuple):
    """The values of an image that has more than 8 bits."""

    name: str
    low: float
    high: float
    contrast: float
    """Their range without the 2% at each end, where a sensor's dead pixels are."""
    white: float
    """By its type or its file."""
    fits_8_bits: bool
    can_stretch: bool = True

    @classmethod
    def of(cls, values: Array, white: float, name: str) -> "Depth":
        ordered = np.sort(values, axis=None).astype(np.float64)
        if not np.isfinite(ordered[[0, -1]]).all():
            raise InputError(f"{name} has pixels that are NaN or infinite. Fill them in, or remove it.")
        odd = len(ordered) // 50
        greys = ordered * 255 / white
        fits = bool((abs(greys - np.rint(greys).clip(0, 255)) <= 1e-5 * greys).all())
        return cls(name, ordered[0], ordered[-1], ordered[-1 - odd] - ordered[odd], white, fits)


def choose_levels(depths: Sequence[Depth], count: int, held_out: Mapping[float, str]) -> Levels | None:
    """From the deep ones among `count` training images. None where the range of each image's type serves.

    `held_out` has the other splits' whites, each with an image. A dark array must not pass for one on a smaller scale.
    """
    whites = {each.white: each.name for each in depths} | dict(held_out)
    if not depths or (len(whites) == 1 and all(each.fits_8_bits for each in depths)):
        return None
    if min(whites) == 1 < max(whites):
        raise InputError(f"{whites[1]} is on a scale of 0 to 1, and {whites[max(whites)]} is not. Save all on one.")
    low, high = float(min(each.low for each in depths)), float(max(each.high for each in depths))
    levels = SIXTEEN_BITS if len(whites) > 1 else None
    span = max(whites)
    if low < 0 or high > span or 0 < high - low < span / 4:
        if sum(each.can_stretch for each in depths) < count:
            raise InputError(
                f"{depths[0].name} has values that 8 bits would lose, and 8-bit images or 16-bit colour files cannot "
                "be stretched with it. Save all the images with 8 bits, as 16-bit grey, or in an .npz."
            )
        levels, span = (low, high), high - low
    varied = [each for each in depths if each.contrast and not each.fits_8_bits]
    if varied and statistics.median(each.contrast for each in varied) * 255 < _FEWEST_GREYS * span:
        raise InputError(
            f"8 bits would flatten {min(varied, key=lambda each: each.contrast).name} and others like it, since the "
            f"values of all the images run from {low:g} to {high:g}. Clip them to the range that matters."
        )
    return levels
