"""Measures and decodes images a batch at a time, in parallel if there are many."""

import collections
import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from raytrain.data.files.sources import Source, scratch_folder
from raytrain.data.images.examples import Example
from raytrain.data.images.levels import ValueRange
from raytrain.data.images.pixels import Picture, measure, to_pixels
from raytrain.data.images.schema import Levels, Shape
from raytrain.data.prepared.staging import Staging
from raytrain.storage.location import Location

_BATCH_IMAGES = 1024
_BATCH_BYTES = 1 << 24


@dataclass(frozen=True)
class _Batch:
    """This is all that a process needs to measure or decode some images."""

    examples: list[Example]
    shape: Shape | None
    levels: Levels | None
    scratch: Path | None
    """The caller's scratch folder, if this runs in its process. Remote files that are kept there serve both passes."""
    kept_in: Location | None
    """The folder in which the pixels outlast an interruption, if they are to."""


def measured(examples: Iterable[Example], staging: Staging) -> Iterator[tuple[Shape, ValueRange | None]]:
    for _, measures in _mapped(_measure, examples, None, None, staging):
        yield from measures


def decoded(
    examples: Iterable[Example], shape: Shape, levels: Levels | None, staging: Staging
) -> Iterator[tuple[Example, bytes]]:
    size = math.prod(shape)
    for batch, pixels in _mapped(_decode, examples, shape, levels, staging):
        yield from ((example, pixels[index * size : (index + 1) * size]) for index, example in enumerate(batch))


def _mapped(
    function: Callable[[_Batch], Any],
    examples: Iterable[Example],
    shape: Shape | None,
    levels: Levels | None,
    staging: Staging,
) -> Iterator[tuple[list[Example], Any]]:
    """Yields each batch of examples with what `function` makes of it."""
    in_flight: collections.deque[list[Example]] = collections.deque()

    def batches(run: Iterable[Example], scratch: Path | None, kept_in: Location | None) -> Iterator[_Batch]:
        for batch in _batched(run, math.prod(shape) if shape else 0):
            in_flight.append(batch)
            yield _Batch(batch, shape, levels, scratch, kept_in)

    for are_arrays, run in itertools.groupby(examples, lambda example: isinstance(example.picture, np.ndarray)):
        # Pixels that are arrays already are quicker to use than to send.
        if staging.is_persistent and not are_arrays:
            results = staging.map(function, batches(run, None, staging.work / "pixels"), "Reading images")
        else:
            results = map(function, batches(run, staging.scratch, None))
        for result in results:
            yield in_flight.popleft(), result


def _batched(examples: Iterable[Example], decoded_bytes: int) -> Iterator[list[Example]]:
    """Cuts examples into batches of a bounded size, counting each one's bytes before and after decoding."""
    batch: list[Example] = []
    size = 0
    for example in examples:
        batch.append(example)
        picture = example.picture
        size += decoded_bytes + (len(picture) if isinstance(picture, bytes) else getattr(picture, "nbytes", 0))
        if len(batch) == _BATCH_IMAGES or size > _BATCH_BYTES:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _measure(batch: _Batch) -> list[tuple[Shape, ValueRange | None]]:
    return list(itertools.starmap(measure, _pictures(batch)))


def _decode(batch: _Batch) -> bytes:
    """The pixels of all the batch's images. Those that an interrupted job has kept are not decoded again."""
    assert batch.shape is not None
    file = _kept_file(batch)
    pixels = file.read() if file else None
    if pixels and len(pixels) == len(batch.examples) * math.prod(batch.shape):
        return pixels
    pixels = b"".join(
        to_pixels(picture, name, batch.shape, batch.levels, white).tobytes()
        for picture, name, white in _pictures(batch)
    )
    if file:
        file.write(pixels)
    return pixels


def _pictures(batch: _Batch) -> Iterator[tuple[Picture, str, float]]:
    with scratch_folder() as scratch:
        for example in batch.examples:
            picture = example.picture
            fetched = picture.fetch(batch.scratch or scratch) if isinstance(picture, Source) else picture
            yield fetched, example.name, example.white


def _kept_file(batch: _Batch) -> Location | None:
    """The file that keeps the batch's pixels. There is none if a change to one of its images would not show."""
    if batch.kept_in is None:
        return None
    digest = hashlib.sha256(json.dumps([batch.shape, batch.levels]).encode())
    for picture in (example.picture for example in batch.examples):
        if isinstance(picture, Source) and picture.version():
            digest.update(json.dumps([picture.location.url, picture.version()]).encode())
        elif isinstance(picture, bytes):
            digest.update(hashlib.sha256(picture).digest())
        else:
            return None
    return batch.kept_in / digest.hexdigest()[:32]
