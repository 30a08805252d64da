"""A CSV of images' names and labels."""

import os
import posixpath
import unicodedata
from collections.abc import Iterator

from raytrain.config.data import ImageSettings
from raytrain.data.files.records.segment import Segment
from raytrain.data.files.records.separated import read_rows
from raytrain.data.files.sources import Source, find_sources, split_of
from raytrain.data.images.examples import (
    IMAGE_COLUMNS,
    LABEL_COLUMNS,
    Example,
    Reading,
    as_label,
    choose_column,
    known_columns,
)
from raytrain.data.images.pixels import SUFFIXES
from raytrain.errors import InputError
from raytrain.storage.location import Location

_IDS = ("imageid", "id")
_ADVICE = "Set data.image_folder to the folder that holds the images"


def read_listing(file: Source, reading: Reading) -> Iterator[Example]:
    return listed_images(file, reading.settings)


def listed_images(file: Source, settings: ImageSettings) -> Iterator[Example]:
    def reject(line: int, problem: str) -> None:
        raise InputError(f"{file}:{line}: {problem}. Mend or remove it.")

    segment = Segment(file, "csv", settings.encoding)
    finder = _Finder(file, settings.image_folder)
    rows = [(line, [cell.strip() for cell in cells]) for line, cells in read_rows(segment, reject)]
    start = next((index for index, (_, cells) in enumerate(rows) if any(map(finder.is_image, cells))), None)
    if start is None:
        raise InputError(f"{file} names no image file. {_ADVICE}, or write their paths with extensions.")
    first = rows[start][1]
    # Only a usual name shows that the rows above a header are titles.
    top = next((index for index in range(start) if known_columns(rows[index][1], IMAGE_COLUMNS + LABEL_COLUMNS)), 0)
    # A row whose label comes again is no header, but one whose image is missing.
    labels = {cells[-1] for _, cells in rows[start:] if cells[-1] and cells != rows[top][1]}
    has_header = top < start and rows[top][1][-1] not in labels
    header = rows[top][1] if has_header else [str(number + 1) for number in range(len(first))]
    paths = [name for name, cell in zip(header, first, strict=False) if cell.lower().endswith(SUFFIXES)]
    paths = paths or [name for name, cell in zip(header, first, strict=False) if name and finder.is_image(cell)]
    candidates = paths if len(paths) == 1 else known_columns(paths, IMAGE_COLUMNS) or known_columns(paths, _IDS)
    image_column = choose_column(header, candidates, "image_column", settings.image_column, str(file))
    others = [name for name in header if name and name != image_column]
    candidates = known_columns(others, LABEL_COLUMNS) or others
    label_column = choose_column(header, candidates, "label_column", settings.label_column, str(file))
    for line, cells in rows[top + 1 if has_header else 0 :]:
        if any(cells[len(header) :]):
            reject(line, "this row has more cells than the header. A cell that holds the separator needs quotes")
        if cells != header:
            values = dict(zip(header, cells, strict=False))
            image = finder.find(values.get(image_column, ""), f"{file}:{line}")
            yield Example(str(image), image, as_label(values.get(label_column), f"{file}:{line}"))


class _Finder:
    """Finds a CSV's images in `data.image_folder`, or else from the CSV's folder or the current one."""

    def __init__(self, listing: Source, folders: list[str]) -> None:
        self._listing = listing
        self._known: dict[str, list[Source]] = {}
        for image in find_sources({"image_folder": folders})["image_folder"]:
            if (path := _plain(image.relative)).lower().endswith(SUFFIXES):
                for name in {path, posixpath.basename(path)}:
                    self._known.setdefault(name, []).append(image)
                    self._known.setdefault(name.rpartition(".")[0], []).append(image)

    def is_image(self, cell: str) -> bool:
        path = cell.partition("?")[0] if cell.startswith("http") else cell
        return path.lower().endswith(SUFFIXES) or _plain(cell) in self._known

    def find(self, cell: str, where: str) -> Source:
        if found := self._known.get(_plain(cell)):
            # train_images and test_images may both count from 0.jpg.
            own = [each for each in found if split_of(each.location.parent.name) == split_of(self._listing.relative)]
            if len(found := own or found) > 1:
                raise InputError(f"{where}: {cell!r} may be {found[0]} or {found[1]}. Write more of its path.")
            return found[0]
        path = cell.replace("\\", "/")
        beside = self._listing.location.parent / path
        if "://" in path or not (self._listing.location.is_local or self._known):
            return Source(Location.of(path) if "://" in path else beside, path)
        for place in [path] if os.path.isabs(path) else [beside.url, path]:
            if os.path.isfile(place):
                return Source(Location.of(place), path)
        raise InputError(f"{where}: there is no image {path!r}. {_ADVICE}, or correct the row.")


def _plain(path: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", path.replace("\\", "/")))
