"""Chooses a reader for each file of images, by its name."""

import re
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator

import pyarrow as pa

from raytrain.config.data import ImageSettings
from raytrain.config.section import SettingError
from raytrain.data.files.sources import Source
from raytrain.data.images.cifar import names_beside, read_cifar_archive, read_cifar_batch
from raytrain.data.images.classes import class_files
from raytrain.data.images.examples import Example, ReadContext
from raytrain.data.images.folders import read_folders
from raytrain.data.images.idx import is_labels, labels_beside, read_idx
from raytrain.data.images.listing import listed_images, read_listing
from raytrain.data.images.npz import read_npz
from raytrain.data.images.parquet import read_parquet
from raytrain.data.images.pixels import SUFFIXES
from raytrain.data.notes import first_and_count
from raytrain.errors import InputError

Reader = Callable[[Source, ReadContext], Iterator[Example]]

_READERS: dict[str, Reader] = {
    r"\.(csv|tsv)$": read_listing,
    r"\.(parquet|pq)$": read_parquet,
    r"\.npz$": read_npz,
    r"\.(tar|tar\.gz|tgz)$": read_cifar_archive,
    r"\.bin$": read_cifar_batch,
    r"idx3|images.*ubyte": read_idx,
}
_FORMATS = "a folder for each class, CSV, Parquet, IDX, a CIFAR binary archive or .npz"
_DAMAGE = (
    OSError,
    ValueError,
    EOFError,
    struct.error,
    zlib.error,
    tarfile.TarError,
    zipfile.BadZipFile,
    pa.ArrowException,
)


def is_image(file: Source) -> bool:
    return file.relative.lower().endswith(SUFFIXES)


def read_examples(files: list[Source], context: ReadContext) -> Iterator[Example]:
    """Yields one split's examples: first its image files, and then what its other files hold or list."""
    images = list(filter(is_image, files))
    containers = _containers(files)
    if not images and not containers:
        raise SettingError(context.split, f"names {files[0]}, which is not images. Name {_FORMATS}.")
    found = [file for file in containers if not file.named]  # A folder may hold the files of several splits.
    names = context.names_for_split([file.relative for file in found], str(found[0].location.parent)) if found else []
    if skipped := [file for file in files if not is_image(file) and file not in containers and not is_labels(file)]:
        context.note(f"Skipped {first_and_count(skipped)}: not images.")
    yield from read_folders(images, context.split)
    for file in containers:
        reader = _reader(file)
        if reader and (file.named or file.relative in names):
            try:
                yield from reader(file, context)
            except _DAMAGE as error:
                reason = str(error).splitlines()[0].rstrip(".") if str(error) else "it is damaged"
                raise InputError(f"Cannot read {file}: {reason}. Download or save it again.") from None


def companions(settings: ImageSettings, files: list[Source]) -> list[Source]:
    """The other files that reading these will open."""
    found = class_files(settings)
    for file in _containers(files):
        reader = _reader(file)
        if reader is read_listing:
            found += [image for image, *_ in listed_images(file, settings)]
        elif reader is read_idx:
            found.append(labels_beside(file))
        elif reader is read_cifar_batch:
            found.append(names_beside(file, settings.label_column))
    return found


def _containers(files: list[Source]) -> list[Source]:
    """The files that hold or list many images. One that lies in a folder among images is read only if named."""
    among_images = any(is_image(file) and not file.named for file in files)
    return [file for file in files if not is_image(file) and _reader(file) and (file.named or not among_images)]


def _reader(file: Source) -> Reader | None:
    name = file.relative.rpartition("/")[2].lower()
    return next((reader for pattern, reader in _READERS.items() if re.search(pattern, name)), None)
