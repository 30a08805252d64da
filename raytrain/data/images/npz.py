"""NumPy archives with an array of images and one of labels."""

from collections.abc import Iterator

import numpy as np

from raytrain.data.images.examples import (
    IMAGE_COLUMNS,
    LABEL_COLUMNS,
    Example,
    Reading,
    as_label,
    choose_column,
    known_columns,
)
from raytrain.data.shards import Array
from raytrain.data.sources import Source
from raytrain.errors import InputError


def read_npz(file: Source, reading: Reading) -> Iterator[Example]:
    settings, where = reading.settings, str(file)
    with file.fetch(reading.scratch).open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
        own = (
            archive.files
            if settings.image_column and settings.label_column
            else reading.own_names(archive.files, where)
        )
        unnamed = own == ["arr_0", "arr_1"]
        candidates = own[:1] if unnamed else known_columns(own, IMAGE_COLUMNS)
        image_key = choose_column(archive.files, candidates, "image_column", settings.image_column, where)
        others = [key for key in own if key != image_key]
        candidates = known_columns(others, LABEL_COLUMNS) or others
        label_key = choose_column(archive.files, candidates, "label_column", settings.label_column, where)
        images, labels = _channels_last(archive[image_key], where), _flat(archive[label_key], where)
    if len(images) != len(labels):
        raise InputError(f"{where} has {len(images):,} images and {len(labels):,} labels. Save one label for each.")
    scale = _scale(images, where)
    for number, (image, label) in enumerate(zip(images, labels.tolist(), strict=True), 1):
        name = f"{where}, image {number}"
        yield Example(name, image if scale is None else np.rint(image * scale).astype(np.uint8), as_label(label, name))


def _channels_last(images: Array, where: str) -> Array:
    if images.ndim == 3:
        return images[..., None]
    if images.ndim == 4 and images.shape[3] in (1, 3, 4):
        return images
    if images.ndim == 4 and images.shape[1] in (1, 3, 4):
        return images.transpose(0, 2, 3, 1)
    raise InputError(
        f"{where} has images of the shape {images.shape}. Save them as (count, height, width[, channels])."
    )


def _flat(labels: Array, where: str) -> Array:
    if labels.ndim == 1 or labels.shape[1:] == (1,):
        return labels.ravel()
    if labels.ndim == 2 and ((labels == 1).sum(1) == 1).all() and ((labels != 0).sum(1) == 1).all():
        classes: Array = labels.argmax(1)
        return classes
    raise InputError(f"{where} has labels of the shape {labels.shape}. Save one class for each image.")


def _scale(images: Array, where: str) -> float | None:
    """What brings the values to 0 to 255."""
    if images.dtype == np.uint8 or not images.size:
        return None
    low, high = (float(images.min()), float(images.max())) if images.dtype.kind in "biuf" else (-1, -1)
    if images.dtype == np.uint16 and high > 255:
        return 1 / 257
    if low >= 0 and high <= 1:
        return 255.0
    if low >= 0 and high <= 255:
        return 1.0
    raise InputError(f"{where} has pixels from {low:g} to {high:g}. Save them from 0 to 1 or to 255, not normalised.")
