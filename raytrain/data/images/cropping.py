"""The random resized crop of Szegedy et al. (2015), drawn as torchvision's RandomResizedCrop draws it."""

import math
import random

import numpy as np
from PIL import Image

from raytrain.data.arrays import Array
from raytrain.data.images.pixels import in_channels
from raytrain.data.images.schema import Shape

MAX_ASPECT_RATIO = 4 / 3
_TRIES = 10


def random_crop(image: Image.Image, shape: Shape, min_area: float) -> Array:
    """Scales a random box of the image, at its own size, to the shape."""
    box = random_box(image.width, image.height, min_area)
    scaled = in_channels(image, shape.channels).resize((shape.width, shape.height), Image.Resampling.BICUBIC, box)
    return np.asarray(scaled).reshape(shape)


def random_box(width: int, height: int, min_area: float) -> tuple[int, int, int, int]:
    """Returns the left, top, right and bottom. If no box fits after some tries, it is the largest at the centre."""
    for _ in range(_TRIES):
        area = width * height * random.uniform(min_area, 1)
        aspect = MAX_ASPECT_RATIO ** random.uniform(-1, 1)
        across = round(math.sqrt(area * aspect))
        down = round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            left = random.randint(0, width - across)
            top = random.randint(0, height - down)
            return left, top, left + across, top + down
    across = min(width, round(height * MAX_ASPECT_RATIO))
    down = min(height, round(width * MAX_ASPECT_RATIO))
    left = (width - across) // 2
    top = (height - down) // 2
    return left, top, left + across, top + down
