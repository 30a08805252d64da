"""Decodes images into scratch files, and writes them to shards in an order that mixes the classes."""

import functools
import hashlib
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from raytrain.config.data import ImageSettings
from raytrain.config.section import SettingError
from raytrain.data.files.overlaps import NOT_HELD_OUT, is_archive, is_named_twice
from raytrain.data.files.sources import Source
from raytrain.data.holding_out import hold_out
from raytrain.data.images.classes import ClassMap, given_names
from raytrain.data.images.decoding import decoded, measured
from raytrain.data.images.examples import Example, Label, Reading
from raytrain.data.images.levels import choose_levels
from raytrain.data.images.readers import is_image, read_examples
from raytrain.data.images.schema import ImageSchema, Shape
from raytrain.data.labels import note_look_alikes
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.schema import Schema
from raytrain.data.prepared.shards import Array
from raytrain.data.prepared.staging import Staging

_LARGEST_DEFAULT_SIDE = 224
_CHUNK_BYTES = 1 << 22


@dataclass(frozen=True)
class _Rows:
    pixels: Array
    """A map of a scratch file: (count, height, width, channels)."""
    labels: Array
    digests: Array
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

    def examples(split: str) -> Iterator[Example]:
        return read_examples(sources[split], Reading(settings, split, staging.scratch, note))

    held_out: set[Hashable] = set()
    whites: dict[float, str] = {}
    for split in [] if known else [split for split in sources if split != "train"]:
        origins = set()
        for example in examples(split):
            origins.add(example.origin)
            if isinstance(example.picture, np.ndarray) and example.picture.dtype != np.uint8:
                whites[example.white] = example.name
        archive = is_archive(sources[split][0].relative)
        # Whoever names an archive for data.test too expects it to have a test split.
        if not is_named_twice(sources["train"], sources[split]) or (archive and split == "test"):
            held_out |= origins
        elif archive and any(each.origin in origins for each in islice(examples("train"), 1)):
            note(NOT_HELD_OUT.format(split))

    def own(split: str) -> Iterator[Example]:
        return _without(examples(split), held_out, note) if split == "train" and held_out else examples(split)

    if known:
        shape, levels = known.shape, known.levels
    else:
        measures = list(measured(own("train"), staging))
        shape = _choose_shape(settings, Counter(shape for shape, _ in measures), note)
        levels = choose_levels([depth for _, depth in measures if depth], len(measures), whites)
        if levels:
            note(f"The images' values from {levels[0]:g} to {levels[1]:g} become black to white, here and in predict.")
    are_folders = any(map(is_image, sources.get("train", ())))
    classes = ClassMap(given_names(settings, staging.scratch), known.classes if known else None, are_folders)
    splits = {
        split: _store(split, decoded(own(split), shape, levels, staging), shape, classes, staging) for split in sources
    }
    if known is None:
        train = splits["train"]
        count = settings.held_out(len(train.order))
        if (held := hold_out(train.digests[train.order], train.labels[train.order], count, note)).any():
            splits |= {
                "train": replace(train, order=train.order[~held]),
                "valid": replace(train, order=train.order[held]),
            }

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
        known = ImageSchema(shape, classes.names, counts, mean, deviation, levels)
    return staging.finish(known, {split: {"examples": len(rows.order)} for split, rows in splits.items()})


def _without(examples: Iterable[Example], held_out: set[Hashable], note: Callable[[str], None]) -> Iterator[Example]:
    """Two lists may name one image."""
    is_held: Counter[bool] = Counter()
    for example in examples:
        is_held[held := example.origin in held_out] += 1
        if not held:
            yield example
    if is_held[True] and not is_held[False]:
        raise SettingError("train", "has only images that data.valid or data.test names too. Give each its own.")
    if is_held[True]:
        note(f"Left {is_held[True]:,} images out of data.train, because data.valid or data.test has them.")


def _choose_shape(settings: ImageSettings, shapes: Counter[Shape], note: Callable[[str], None]) -> Shape:
    sizes: Counter[tuple[int, int]] = Counter()
    for shape, count in shapes.items():
        sizes[shape.height, shape.width] += count
    size = settings.size
    if size is None:
        commonest = max(sizes, key=lambda size: (sizes[size], size), default=(1, 1))
        if settings.square:
            commonest = min(commonest), min(commonest)
        scale = min(1, _LARGEST_DEFAULT_SIDE / max(commonest))
        size = max(1, round(commonest[0] * scale)), max(1, round(commonest[1] * scale))
        if set(sizes) - {size}:
            note(f"Images are scaled and cropped to {size[0]} high and {size[1]} wide. data.size chooses another size.")
    return Shape(*size, settings.channels or max((shape.channels for shape in shapes), default=1))


def _store(
    split: str, images: Iterable[tuple[Example, bytes]], shape: Shape, classes: ClassMap, staging: Staging
) -> _Rows:
    """Rows are ordered by a hash of their pixels. That mixes sorted input, whatever its names or its format."""
    labels: list[Label] = []
    first_seen: dict[Label, str] = {}
    hashes = bytearray()
    with (path := staging.scratch / f"{split}.pixels").open("wb") as file:
        for example, pixels in images:
            file.write(pixels)
            hashes += hashlib.sha256(pixels).digest()[:8]
            labels.append(classes.label(example))
            first_seen.setdefault(labels[-1], example.name)
    if not classes.names:
        classes.fit(first_seen)
        note_look_alikes(f"data.{split}", classes.names, staging.note)
    indices = {label: classes.index(label, where) for label, where in first_seen.items()}
    numbers, digests = np.array([indices[label] for label in labels], "<i4"), np.frombuffer(hashes, ">u8")
    order = np.lexsort((numbers, digests))
    if not (order := order[numbers[order] >= 0]).size:
        raise SettingError(split, "has no images with a label. Name a file or folder with some.")
    if len(order) < len(labels):
        staging.note(f"Left {len(labels) - len(order):,} images out of data.{split}: -1 marks them as without a label.")
    return _Rows(np.memmap(path, np.uint8, "r", shape=(len(labels), *shape)), numbers, digests, order)


def _moments(histogram: list[int]) -> tuple[float, float]:
    """From whole numbers, so that they are the same on every machine."""
    count, first, second = (sum(times * value**power for value, times in enumerate(histogram)) for power in range(3))
    return first / (255 * count), math.sqrt((second * count - first**2) / (255 * count) ** 2)
