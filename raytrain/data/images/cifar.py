"""Reads the binary version of CIFAR-10 and CIFAR-100: the archive as published, or its .bin files."""

import tarfile
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO

import numpy as np

from raytrain.data.files.sources import Source
from raytrain.data.images.examples import Example, ReadContext
from raytrain.errors import InputError

_IMAGE_BYTES = 3 * 32 * 32
_NAMES_BYTES = 1 << 20


def read_cifar_archive(file: Source, context: ReadContext) -> Iterator[Example]:
    with tarfile.open(file.fetch(context.scratch)) as archive:
        members = {PurePosixPath(member.name).name: member for member in archive if member.isfile()}

        def opened(name: str) -> IO[bytes]:
            stream = archive.extractfile(members[name])
            assert stream is not None
            return stream

        batches = sorted(name for name in members if name.endswith(".bin") and not name.startswith("."))
        if not batches:
            raise InputError(
                f"{file} is not a CIFAR binary archive. For CIFAR, download the binary version: the Python one is "
                "pickles, which can run code. Unpack any other archive, and name its folder."
            )
        for name in context.names_for_split(batches, str(file)):
            names_file = _names_file(name, context.settings.label_column)
            names = opened(names_file).read(_NAMES_BYTES) if names_file in members else None
            yield from _records(opened(name), f"{file}, {name}", names_file, names)


def read_cifar_batch(file: Source, context: ReadContext) -> Iterator[Example]:
    beside = names_beside(file, context.settings.label_column)
    with file.fetch(context.scratch).open("rb") as stream:
        yield from _records(stream, str(file), beside.relative, beside.location.read())


def names_beside(file: Source, label_column: str | None) -> Source:
    """The file of class names that goes with a .bin file."""
    name = _names_file(file.location.name, label_column)
    return Source(file.location.parent / name, name)


def _names_file(batch: str, label_column: str | None) -> str:
    if "batch" in batch.lower():
        return "batches.meta.txt"
    return "coarse_label_names.txt" if label_column == "coarse_label" else "fine_label_names.txt"


def _records(stream: IO[bytes], where: str, names_file: str, names: bytes | None) -> Iterator[Example]:
    """A record is its label, then three planes of pixels. CIFAR-100's has a coarse label and a fine one."""
    label_bytes = 1 if names_file.startswith("batches") else 2
    label_at = 1 if names_file.startswith("fine") else 0
    classes = names.decode().split() if names else None
    for number, record in enumerate(iter(lambda: stream.read(label_bytes + _IMAGE_BYTES), b""), 1):
        if len(record) < label_bytes + _IMAGE_BYTES:
            raise ValueError(f"it ends within image {number:,}")
        pixels = np.frombuffer(record, np.uint8, offset=label_bytes).reshape(3, 32, 32).transpose(1, 2, 0)
        yield Example(f"{where}, image {number}", pixels, record[label_at], classes)
