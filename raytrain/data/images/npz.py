"""Reads NumPy archives with an array of images and one of labels."""

from collections.abc import Iterator

import numpy as np

from raytrain.data.arrays import Array
from raytrain.data.files.npz_arrays import read_array
from raytrain.data.files.sources import Source, split_of
from raytrain.data.images.examples import (
    IMAGE_COLUMNS,
    Example,
    ReadContext,
    as_label,
    choose_column,
    known_columns,
    label_candidates,
)
from raytrain.data.images.pixels import MAX_PIXELS
from raytrain.errors import InputError


def read_npz(file: Source, context: ReadContext) -> Iterator[Example]:
    where = str(file)
    with file.fetch(context.scratch).open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
        image_key, label_key = _choose_keys(archive.files, context, where)
        images = _channels_last(read_array(archive, image_key, where), where)
        labels = read_array(archive, label_key, where)
    if not (context.settings.multi_label and labels.ndim == 2):
        labels = _flat(labels, where)
    if len(images) != len(labels):
        raise InputError(f"{where} has {len(images):,} images and {len(labels):,} labels. Save one label for each.")
    if images.shape[1] * images.shape[2] > MAX_PIXELS:
        raise InputError(f"{where} has images of over {MAX_PIXELS:,} pixels. Scale them down.")
    white = _white(images, where) if images.size and images.dtype != np.uint8 else 255
    for number, (image, label) in enumerate(zip(images, labels.tolist(), strict=True), 1):
        name = f"{where}, image {number} of {image_key}"
        yield Example(name, image, as_label(label, name), white=white)


def _choose_keys(keys: list[str], context: ReadContext, where: str) -> tuple[str, str]:
    """The keys of this split's images and labels."""
    image = context.settings.image_column
    label = context.settings.label_column
    # Keys such as x_train are meant for training, where the archive has other splits.
    if context.split != "train" and split_of(image or "") == "train":
        image = None
        label = None
    in_split = keys if image and label else context.names_for_split(keys, where)
    candidates = ["arr_0"] if in_split == ["arr_0", "arr_1"] else known_columns(in_split, IMAGE_COLUMNS)
    image = choose_column(keys, candidates, "image", image, where)
    return image, choose_column(keys, label_candidates(in_split, image), "label", label, where)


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
    """One label for each image, from the shapes (count,), (count, 1) and one-hot (count, classes).

    Other vectors stay as they are, and may give an image several classes.
    """
    if labels.ndim == 1 or labels.shape[1:] == (1,):
        return labels.ravel()
    if labels.ndim == 2 and ((labels == 1).sum(1) == 1).all() and ((labels != 0).sum(1) == 1).all():
        classes: Array = labels.argmax(1)
        return classes
    if labels.ndim == 2:
        return labels
    raise InputError(f"{where} has labels of the shape {labels.shape}. Save one class for each image.")


def _white(images: Array, where: str) -> float:
    """Guesses the value of white from the brightest pixel."""
    low, high = (float(images.min()), float(images.max())) if images.dtype.kind in "biuf" else (-1, -1)
    if low < 0 and images.dtype.kind != "i":
        raise InputError(
            f"{where} has pixels from {low:g} to {high:g}. Save them from 0 to 1 or to 255, not normalised."
        )
    if high <= 1:
        return 1
    return 255 if high <= 255 else 65535
