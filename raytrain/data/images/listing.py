"""Reads a CSV that lists image files with their labels."""

import os
import posixpath
import unicodedata
from collections.abc import Iterator

from raytrain.config.data import ImageSettings
from raytrain.data.files.records.segment import Segment
from raytrain.data.files.records.separated import TOO_MANY_CELLS, Row, read_rows
from raytrain.data.files.sources import Source, find_sources, split_of
from raytrain.data.images.examples import (
    IMAGE_COLUMNS,
    LABEL_COLUMNS,
    Example,
    Label,
    ReadContext,
    as_label,
    choose_column,
    known_columns,
    label_candidates,
)
from raytrain.data.images.pixels import SUFFIXES
from raytrain.errors import InputError
from raytrain.storage.location import Location

_IDS = ("imageid", "id")
_ADVICE = "Set data.image_folder to the folder that holds the images"


def read_listing(file: Source, context: ReadContext) -> Iterator[Example]:
    for image, label, where in listed_images(file, context.settings):
        yield Example(str(image), image, label, listed_at=where)


def listed_images(file: Source, settings: ImageSettings) -> Iterator[tuple[Source, Label, str]]:
    """Yields each image with its label, and the file and line that list it."""
    segment = Segment(file, "csv", settings.encoding)
    finder = _Finder(file, settings.image_folder)
    rows = [(line, [cell.strip() for cell in cells]) for line, cells in read_rows(segment, segment.refuse)]
    start = next((index for index, (_, cells) in enumerate(rows) if any(map(finder.is_image, cells))), None)
    if start is None:
        raise InputError(f"{file} names no image file. {_ADVICE}, or write their paths with extensions.")
    header, body = _header_and_body(rows, start)
    candidates = _image_candidates(header, rows[start][1], finder)
    image_column = choose_column(header, candidates, "image", settings.image_column, str(file))
    candidates = label_candidates(header, image_column)
    label_column = choose_column(header, candidates, "label", settings.label_column, str(file))
    for line, cells in body:
        if any(cells[len(header) :]):
            segment.refuse(line, TOO_MANY_CELLS)
        if cells != header:
            values = dict(zip(header, cells, strict=False))
            where = f"{file}:{line}"
            yield finder.find(values.get(image_column, ""), where), as_label(values.get(label_column), where), where


def _header_and_body(rows: list[Row], start: int) -> tuple[list[str], list[Row]]:
    """Looks for a header above `start`, the first row that names an image. Without one, the columns are numbered."""
    # Only a usual name shows that the rows above a header are titles.
    top = next((index for index in range(start) if known_columns(rows[index][1], IMAGE_COLUMNS + LABEL_COLUMNS)), 0)
    header = rows[top][1]
    # A row whose label comes again is no header, but one whose image is missing.
    labels = {cells[-1] for _, cells in rows[start:] if cells[-1] and cells != header}
    if top < start and header[-1] not in labels:
        return header, rows[top + 1 :]
    return [str(number + 1) for number in range(len(rows[start][1]))], rows


def _image_candidates(header: list[str], cells: list[str], finder: "_Finder") -> list[str]:
    """The columns in which one row's `cells` name an image. Of several, only those with a usual name count."""
    row = list(zip(header, cells, strict=False))
    columns = [name for name, cell in row if cell.lower().endswith(SUFFIXES)]
    if not columns:
        columns = [name for name, cell in row if name and finder.is_image(cell)]
    if len(columns) == 1:
        return columns
    return known_columns(columns, IMAGE_COLUMNS) or known_columns(columns, _IDS)


class _Finder:
    """Finds a CSV's images in `data.image_folder`, or else from the CSV's folder or the current one."""

    def __init__(self, listing: Source, folders: list[str]) -> None:
        self._listing = listing
        self._known: dict[str, list[Source]] = {}
        """The images in `folders`, by their paths and their names, each with and without its extension."""
        for image in find_sources({"image_folder": folders})["image_folder"]:
            path = _normalised(image.relative)
            if path.lower().endswith(SUFFIXES):
                for name in {path, posixpath.basename(path)}:
                    self._known.setdefault(name, []).append(image)
                    self._known.setdefault(name.rpartition(".")[0], []).append(image)

    def is_image(self, cell: str) -> bool:
        path = cell.partition("?")[0] if cell.startswith("http") else cell
        return path.lower().endswith(SUFFIXES) or _normalised(cell) in self._known

    def find(self, cell: str, where: str) -> Source:
        if found := self._known.get(_normalised(cell)):
            # train_images and test_images may both count from 0.jpg.
            split = split_of(self._listing.relative)
            found = [image for image in found if split_of(image.location.parent.name) == split] or found
            if len(found) > 1:
                raise InputError(f"{where}: {cell!r} may be {found[0]} or {found[1]}. Write more of its path.")
            return found[0]
        path = cell.replace("\\", "/")
        if "://" in path:
            return Source(Location.of(path), path)
        beside = self._listing.location.parent / path
        if not beside.is_local and not self._known:
            return Source(beside, path)
        places = [path] if os.path.isabs(path) else [beside.url, path]
        for place in places:
            if os.path.isfile(place):
                return Source(Location.of(place), path)
        raise InputError(f"{where}: there is no image {path!r}. {_ADVICE}, or correct the row.")


def _normalised(path: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", path.replace("\\", "/")))
