"""Opens images a batch at a time, in any process."""

import collections
import hashlib
import itertools
import json
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from raytrain.data.files.sources import Source
from raytrain.data.images.examples import Example
from raytrain.data.images.levels import Depth
from raytrain.data.images.pixels import Picture, measure, to_pixels
from raytrain.data.images.schema import Levels, Shape
from raytrain.data.prepared.staging import Staging
from raytrain.storage.location import Location

_MOST_IMAGES, _MOST_BYTES = 1024, 1 << 24


@dataclass(frozen=True)
class _Batch:
    examples: list[Example]
    shape: Shape | None
    levels: Levels | None
    scratch: Path | None
    """The caller's, if this runs in its process. Remote files that are kept there serve both passes."""
    kept_in: Location | None
    """Where the pixels outlast an interruption."""


def measured(examples: Iterable[Example], staging: Staging) -> Iterator[tuple[Shape, Depth | None]]:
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
    # Pixels that are arrays already are quicker to use than to send.
    for are_arrays, some in itertools.groupby(examples, lambda example: isinstance(example.picture, np.ndarray)):
        is_shared = staging.is_lasting and not are_arrays
        under_way: collections.deque[list[Example]] = collections.deque()
        places = (None, staging.work / "pixels") if is_shared else (staging.scratch, None)
        batches = (
            _Batch(batch, shape, levels, *places) for batch in _batched(some, math.prod(shape or (0,)), under_way)
        )
        for result in staging.map(function, batches, "Reading images") if is_shared else map(function, batches):
            yield under_way.popleft(), result


def _batched(
    examples: Iterable[Example], image_bytes: int, log: collections.deque[list[Example]]
) -> Iterator[list[Example]]:
    batch: list[Example] = []
    size = 0
    for example in examples:
        batch.append(example)
        picture = example.picture
        size += image_bytes + (len(picture) if isinstance(picture, bytes) else getattr(picture, "nbytes", 0))
        if len(batch) == _MOST_IMAGES or size > _MOST_BYTES:
            log.append(batch)
            yield batch
            batch, size = [], 0
    if batch:
        log.append(batch)
        yield batch


def _measure(batch: _Batch) -> list[tuple[Shape, Depth | None]]:
    return [measure(*each) for each in _pictures(batch)]


def _decode(batch: _Batch) -> bytes:
    assert batch.shape is not None
    key = _key(batch) if batch.kept_in else None
    file = batch.kept_in / key if batch.kept_in and key else None
    if file and (pixels := file.read()) and len(pixels) == len(batch.examples) * math.prod(batch.shape):
        return pixels
    pixels = b"".join(
        to_pixels(picture, name, batch.shape, batch.levels, white).tobytes()
        for picture, name, white in _pictures(batch)
    )
    if file:
        file.write(pixels)
    return pixels


def _pictures(batch: _Batch) -> Iterator[tuple[Picture, str, float]]:
    with tempfile.TemporaryDirectory(prefix="raytrain-") as own:
        for example in batch.examples:
            picture = example.picture
            fetched = picture.fetch(batch.scratch or Path(own)) if isinstance(picture, Source) else picture
            yield fetched, example.name, example.white


def _key(batch: _Batch) -> str | None:
    digest = hashlib.sha256(json.dumps([batch.shape, batch.levels]).encode())
    for picture in (example.picture for example in batch.examples):
        if isinstance(picture, Source) and picture.version():
            digest.update(json.dumps([picture.location.url, picture.version()]).encode())
        elif isinstance(picture, bytes):
            digest.update(hashlib.sha256(picture).digest())
        else:
            return None
    return digest.hexdigest()[:32]
