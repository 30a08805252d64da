"""Reads IDX files such as MNIST's, gzipped or not. The labels are in a file beside the images."""

import gzip
import re
import struct
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path

import numpy as np

from raytrain.data.files.sources import Source
from raytrain.data.images.examples import Example, ReadContext
from raytrain.data.images.pixels import MAX_PIXELS
from raytrain.errors import InputError


def read_idx(file: Source, context: ReadContext) -> Iterator[Example]:
    labels_file = labels_beside(file)
    with _open(labels_file.fetch(context.scratch)) as labels, _open(file.fetch(context.scratch)) as images:
        magic, count, height, width = struct.unpack(">4I", images.read(16))
        if magic != 0x803 or not 0 < height * width <= MAX_PIXELS:
            raise ValueError(f"it does not hold 8-bit images of up to {MAX_PIXELS:,} pixels")
        if struct.unpack(">2I", labels.read(8)) != (0x801, count):
            raise InputError(f"{labels_file} does not hold labels for the {count:,} images of {file}. Replace it.")
        for number in range(1, count + 1):
            pixels = images.read(height * width)
            label = labels.read(1)
            if len(pixels) < height * width or not label:
                raise ValueError(f"it or its labels end at image {number:,} of {count:,}")
            picture = np.frombuffer(pixels, np.uint8).reshape(height, width, 1)
            yield Example(f"{file}, image {number}", picture, label[0])


def is_labels(file: Source) -> bool:
    return bool(re.search("labels.idx1", file.location.name, re.IGNORECASE))


def labels_beside(file: Source) -> Source:
    """The file of labels that goes with a file of images. One may be gzipped and the other not."""

    def renamed(match: re.Match[str]) -> str:
        word = {"images": "labels", "idx3": "idx1"}[match[0].lower()]
        return word.upper() if match[0].isupper() else word

    name = re.sub("images|idx3", renamed, file.location.name, flags=re.IGNORECASE)
    alternative = name.removesuffix(".gz") if name.endswith(".gz") else f"{name}.gz"
    for candidate in (name, alternative):
        location = file.location.parent / candidate
        if location != file.location and location.info():
            return Source(location, candidate)
    raise InputError(f"{file} needs its labels beside it. Put them there, named as train-labels-idx1-ubyte is.")


def _open(path: Path) -> gzip.GzipFile | BufferedReader:
    """Detects gzip by the content, because browsers unpack a download and leave its name."""
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if packed else path.open("rb")
