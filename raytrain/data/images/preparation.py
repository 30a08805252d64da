"""Prepares images: decodes them into scratch files, and writes them to shards in an order that mixes the classes."""

import functools
import hashlib
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from raytrain.config.data import ImageSettings, PictureSettings
from raytrain.config.section import SettingError
from raytrain.data.arrays import Array, Columns
from raytrain.data.files.overlaps import NOT_HELD_OUT, is_archive, is_named_twice
from raytrain.data.files.sources import Files, all_files
from raytrain.data.holding_out import hold_out
from raytrain.data.images.classes import ClassMap, given_names
from raytrain.data.images.decoding import decoded, measured
from raytrain.data.images.examples import Example, Label, ReadContext
from raytrain.data.images.levels import choose_levels
from raytrain.data.images.readers import is_image, read_examples
from raytrain.data.images.schema import ImageSchema, Levels, Shape
from raytrain.data.labels import class_counts, is_labelled, note_look_alikes, note_multi_label, note_unlabelled
from raytrain.data.notes import Note
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.schema import Schema
from raytrain.data.prepared.staging import Staging

_LARGEST_DEFAULT_SIDE = 224
_BLOCK_BYTES = 1 << 22


def prepare_images(settings: ImageSettings, sources: Files, staging: Staging, schema: Schema | None) -> Dataset:
    """With a `schema`, the images take its shape and classes."""
    for file in all_files(sources):
        file.download(staging.note)
    known = schema if isinstance(schema, ImageSchema) else None
    reader = _Reader(settings, sources, staging)
    shape, levels = (known.shape, known.levels) if known else reader.survey()
    multi_label = settings.multi_label
    if multi_label is None and any(map(is_image, sources.get("train", ()))):
        multi_label = False  # A folder's name is one class, however it is spelt.
    classes = ClassMap(given_names(settings, staging.scratch), known, multi_label)
    splits = {}
    for split in sources:
        splits[split] = _to_scratch(
            split, decoded(reader.examples(split), shape, levels, staging), shape, classes, staging
        )
    if known is None:
        train = splits["train"]
        count = settings.held_out(len(train.order))
        held = hold_out(train.digests[train.order], train.labels[train.order], count, staging.note)
        if held.any():
            splits["train"] = replace(train, order=train.order[~held])
            splits["valid"] = replace(train, order=train.order[held])

    histogram = np.zeros((shape.channels, 256), np.int64)
    for split, images in splits.items():
        for block in images.blocks():
            staging.add(split, block)
            if split == "train":
                for channel in range(shape.channels):
                    histogram[channel] += np.bincount(block["image"][..., channel].ravel(), minlength=256)
    if known:
        return staging.finish(known)
    labels = splits["train"].labels[splits["train"].order]
    counts = class_counts(labels, len(classes.names)).tolist()
    mean, deviation = map(list, zip(*map(_mean_and_deviation, histogram.tolist()), strict=True))
    schema = ImageSchema(shape, classes.names, counts, mean, deviation, levels)
    if classes.multi_label:
        note_multi_label(labels, staging.note)
        schema = replace(schema, multi_label=replace(classes.multi_label, rows=len(labels)))
    return staging.finish(schema)


class _Reader:
    """Streams each split's examples, as often as it is asked. Training leaves out the images of the other splits."""

    def __init__(self, settings: ImageSettings, sources: Files, staging: Staging) -> None:
        self._settings = settings
        self._sources = sources
        self._staging = staging
        self._note = functools.cache(staging.note)  # A split that is read twice gives each note once.
        self._held_out: set[Hashable] = set()

    def survey(self) -> tuple[Shape, Levels | None]:
        """Makes a first pass, which finds the held-out images and chooses the shape and the levels."""
        whites: dict[float, str] = {}
        for split in self._sources:
            if split != "train":
                whites |= self._survey_held_out(split)
        measures = list(measured(self.examples("train"), self._staging))
        shape = choose_shape(self._settings, Counter(shape for shape, _ in measures), self._note)
        levels = choose_levels([values for _, values in measures if values], len(measures), whites)
        if levels:
            black, white = levels
            self._note(f"The images' values from {black:g} to {white:g} become black to white, here and in predict.")
        return shape, levels

    def examples(self, split: str) -> Iterator[Example]:
        if split == "train" and self._held_out:
            return self._without_held_out(self._read(split))
        return self._read(split)

    def _read(self, split: str) -> Iterator[Example]:
        context = ReadContext(self._settings, split, self._staging.scratch, self._note)
        return read_examples(self._sources[split], context)

    def _survey_held_out(self, split: str) -> dict[float, str]:
        """Marks the split's images as held out. Returns its arrays' values of white, each with an image's name."""
        identities = set()
        whites = {}
        for example in self._read(split):
            identities.add(example.identity)
            if isinstance(example.picture, np.ndarray) and example.picture.dtype != np.uint8:
                whites[example.white] = example.name
        files = self._sources[split]
        in_archive = is_archive(files[0].relative)
        # Whoever names an archive for data.test too expects it to have a test split.
        if not is_named_twice(self._sources["train"], files) or (in_archive and split == "test"):
            self._held_out |= identities
        elif in_archive and any(first.identity in identities for first in islice(self._read("train"), 1)):
            self._note(NOT_HELD_OUT.format(split))
        return whites

    def _without_held_out(self, examples: Iterable[Example]) -> Iterator[Example]:
        """Splits that share no file can still share an image, since two CSVs may list it."""
        left_out = 0
        is_empty = True
        for example in examples:
            if example.identity in self._held_out:
                left_out += 1
            else:
                is_empty = False
                yield example
        if left_out and is_empty:
            raise SettingError("train", "has only images that data.valid or data.test names too. Give each its own.")
        if left_out:
            self._note(f"Left {left_out:,} images out of data.train, because data.valid or data.test has them.")


def choose_shape(settings: PictureSettings, shapes: Counter[Shape], note: Note) -> Shape:
    """Fills in what the settings leave open from the training images' shapes."""
    most_channels = max((shape.channels for shape in shapes), default=1)
    channels = settings.channels or most_channels
    if settings.size:
        return Shape(*settings.size, channels)
    sizes: Counter[tuple[int, int]] = Counter()
    for shape, count in shapes.items():
        sizes[shape.height, shape.width] += count
    commonest = max(sizes, key=lambda size: (sizes[size], size), default=(1, 1))
    if settings.square:
        commonest = min(commonest), min(commonest)
    scale = min(1, _LARGEST_DEFAULT_SIDE / max(commonest))
    height, width = (max(1, round(side * scale)) for side in commonest)
    if set(sizes) - {(height, width)}:
        note(f"Images are scaled and cropped to {height} high and {width} wide. data.size chooses another size.")
    return Shape(height, width, channels)


@dataclass(frozen=True)
class _Decoded:
    """These are a split's images, decoded into a scratch file."""

    pixels: Array
    """A map of that file: (count, height, width, channels)."""
    labels: Array
    digests: Array
    order: Array
    """The rows that belong to the split, in the order that they are to be stored in."""

    def blocks(self) -> Iterator[Columns]:
        for rows in np.array_split(self.order, 1 + len(self.order) * self.pixels[0].nbytes // _BLOCK_BYTES):
            yield {"image": np.asarray(self.pixels[rows]), "label": self.labels[rows]}


def _to_scratch(
    split: str, images: Iterable[tuple[Example, bytes]], shape: Shape, classes: ClassMap, staging: Staging
) -> _Decoded:
    """Writes the pixels to a file, and orders them by their hash. That mixes sorted input, whatever its format."""
    labels: list[Label] = []
    first_seen: dict[Label, str] = {}
    hashes = bytearray()
    path = staging.scratch / f"{split}.pixels"
    with path.open("wb") as file:
        for example, pixels in images:
            file.write(pixels)
            hashes += hashlib.sha256(pixels).digest()[:8]
            labels.append(classes.label(example))
            first_seen.setdefault(labels[-1], example.listed_at or example.name)
    if not classes.names:
        classes.fit(first_seen)
        note_look_alikes(f"data.{split}", classes.names, staging.note)
    distinct = {label: index for index, label in enumerate(first_seen)}
    codes = np.array([distinct[label] for label in labels], int)
    coded = classes.coded(first_seen)
    if not coded.size or not is_labelled(coded).any():
        raise SettingError(split, "has no images with a label. Name a file or folder with some.")
    numbers = coded[codes]
    digests = np.frombuffer(hashes, ">u8")
    ranks = np.unique(coded, axis=0, return_inverse=True)[1].ravel()  # They order the copies of one image.
    order = np.lexsort((ranks[codes], digests))
    order = order[is_labelled(numbers)[order]]
    note_unlabelled(len(labels) - len(order), "images", split, staging.note)
    return _Decoded(np.memmap(path, np.uint8, "r", shape=(len(labels), *shape)), numbers, digests, order)


def _mean_and_deviation(histogram: list[int]) -> tuple[float, float]:
    """Of one channel, on a scale of 0 to 1. The sums are whole numbers, so every machine gets the same."""
    count, total, squares = (sum(times * value**power for value, times in enumerate(histogram)) for power in range(3))
    return total / (255 * count), math.sqrt((squares * count - total**2) / (255 * count) ** 2)
