"""Decodes images into scratch files, and writes them to shards in an order that mixes the classes."""

import functools
import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from raytrain.config.data import ImageSettings
from raytrain.config.section import SettingError
from raytrain.data.dataset import Dataset
from raytrain.data.images.classes import ClassMap, given_names
from raytrain.data.images.decoding import decoded, native_shapes
from raytrain.data.images.examples import Example, Label, Reading
from raytrain.data.images.readers import read_examples
from raytrain.data.images.schema import ImageSchema, Shape
from raytrain.data.look_alikes import note_look_alikes
from raytrain.data.schema import Schema
from raytrain.data.shards import Array
from raytrain.data.sources import Source
from raytrain.data.staging import Staging

_LARGEST_DEFAULT_SIDE = 224
_CHUNK_BYTES = 1 << 22


@dataclass(frozen=True)
class _Rows:
    pixels: Array
    """A map of a scratch file: (count, height, width, channels)."""
    labels: Array
    order: Array
    """The rows of this split, as they are to be stored."""


def prepare_images(
    settings: ImageSettings, sources: dict[str, list[Source]], staging: Staging, schema: Schema | None
) -> Dataset:
    """With a `schema`, the images take its shape and classes."""
    for file in (file for files in sources.values() for file in files):
        file.download(staging.note)
    known = schema if isinstance(schema, ImageSchema) else None
    note = functools.cache(staging.note)  # The training split may be read twice.

    def examples(split: str) -> Iterable[Example]:
        return read_examples(sources[split], Reading(settings, split, staging.scratch, note))

    shape = known.shape if known else _choose_shape(settings, native_shapes(examples("train"), staging), note)
    classes = ClassMap(given_names(settings, staging.scratch), known.classes if known else None)
    splits = {split: _decode(split, examples(split), shape, classes, staging) for split in sources}
    if known is None and settings.valid is None:
        splits |= _hold_out(settings, splits["train"], note)

    histogram = np.zeros((shape.channels, 256), np.int64)
    for split, rows in splits.items():
        for chunk in np.array_split(rows.order, 1 + len(rows.order) * rows.pixels[0].nbytes // _CHUNK_BYTES):
            pixels = np.asarray(rows.pixels[chunk])
            staging.writer(split).add({"image": pixels, "label": rows.labels[chunk]})
            for channel in range(shape.channels if split == "train" else 0):
                histogram[channel] += np.bincount(pixels[..., channel].ravel(), minlength=256)
    if known is None:
        train = splits["train"]
        counts = np.bincount(train.labels[train.order], minlength=len(classes.names)).tolist()
        mean, deviation = map(list, zip(*map(_moments, histogram.tolist()), strict=True))
        known = ImageSchema(shape, classes.names, counts, mean, deviation)
    return staging.finish(known, {split: {"examples": len(rows.order)} for split, rows in splits.items()})


def _choose_shape(settings: ImageSettings, native: Iterable[Shape], note: Callable[[str], None]) -> Shape:
    if settings.size and settings.channels:
        return Shape(*settings.size, settings.channels)
    shapes = Counter(native)
    sizes: Counter[tuple[int, int]] = Counter()
    for shape, count in shapes.items():
        sizes[shape.height, shape.width] += count
    size = settings.size
    if size is None:
        commonest = max(sizes, key=lambda size: (sizes[size], size), default=(1, 1))
        scale = min(1, _LARGEST_DEFAULT_SIDE / max(commonest))
        size = max(1, round(commonest[0] * scale)), max(1, round(commonest[1] * scale))
        if set(sizes) - {size}:
            note(f"Images are scaled and cropped to {size[0]} high and {size[1]} wide. data.size chooses another size.")
    return Shape(*size, settings.channels or max((shape.channels for shape in shapes), default=1))


def _decode(split: str, examples: Iterable[Example], shape: Shape, classes: ClassMap, staging: Staging) -> _Rows:
    """Rows are ordered by a hash of their pixels. That mixes sorted input, whatever its names or its format."""
    labels: list[Label] = []
    first_seen: dict[Label, str] = {}
    hashes = bytearray()
    with (path := staging.scratch / f"{split}.pixels").open("wb") as file:
        for example, pixels in decoded(examples, shape, staging):
            file.write(pixels)
            hashes += hashlib.sha256(pixels).digest()[:8]
            labels.append(classes.label(example))
            first_seen.setdefault(labels[-1], example.name)
    if not labels:
        raise SettingError(split, "has no images. Name a file or folder with some.")
    if not classes.names:
        classes.fit(labels)
        note_look_alikes(f"data.{split}", classes.names, staging.note)
    indices = {label: classes.index(label, where) for label, where in first_seen.items()}
    numbers = np.array([indices[label] for label in labels], "<i4")
    order = np.lexsort((numbers, np.frombuffer(hashes, ">u8")))
    return _Rows(np.memmap(path, np.uint8, "r", shape=(len(labels), *shape)), numbers, order)


def _hold_out(settings: ImageSettings, train: _Rows, note: Callable[[str], None]) -> dict[str, _Rows]:
    """The same share of each class, as nearly as may be. Every class keeps an example to train on."""
    labels, total = train.labels[train.order], len(train.order)
    counts = np.bincount(labels)
    exact = counts * settings.held_out(total) / total
    quotas = exact.astype(np.int64)
    # Classes with none yet come first, and then the largest remainders.
    for label in np.lexsort((quotas - exact, quotas > 0)):
        if quotas.sum() < settings.held_out(total) and quotas[label] < min(exact[label], counts[label] - 1):
            quotas[label] += 1
    held = np.zeros(total, bool)
    for label, quota in enumerate(quotas):
        held[np.flatnonzero(labels == label)[:quota]] = True
    if not held.any():
        return {}
    note(f"data.valid is unset, so {held.sum():,} of {total:,} images are held out to validate, evenly by class.")
    parts = {"train": train.order[~held], "valid": train.order[held]}
    return {split: _Rows(train.pixels, train.labels, order) for split, order in parts.items()}


def _moments(histogram: list[int]) -> tuple[float, float]:
    """From whole numbers, so that they are the same on every machine."""
    count, first, second = (sum(times * value**power for value, times in enumerate(histogram)) for power in range(3))
    return first / (255 * count), math.sqrt((second * count - first**2) / (255 * count) ** 2)
