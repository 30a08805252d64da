"""A CSV of paths and labels."""

import csv
import io
import os
from collections.abc import Iterator
from pathlib import Path

from raytrain.config.data import ImageSettings
from raytrain.data.images.examples import (
    IMAGE_COLUMNS,
    LABEL_COLUMNS,
    Example,
    Label,
    Reading,
    as_label,
    choose_column,
    known_columns,
)
from raytrain.data.images.pixels import SUFFIXES
from raytrain.data.sources import Source
from raytrain.data.text import read_text
from raytrain.errors import InputError
from raytrain.storage.location import Location

Row = tuple[int, list[str]]
"""A line number and its cells."""


def read_listing(file: Source, reading: Reading) -> Iterator[Example]:
    for image, label in listed_images(file, reading.settings, reading.scratch):
        yield Example(str(image), image, label)


def listed_images(file: Source, settings: ImageSettings, scratch: Path) -> Iterator[tuple[Source, Label]]:
    rows = _rows("".join(read_text(file.fetch(scratch), str(file), settings.encoding)), str(file))
    start = next((index for index, (_, cells) in enumerate(rows) if any(map(_is_image, cells))), None)
    if start is None:
        raise InputError(
            f"{file} names no image file. It needs a column of paths with their extensions, and one of labels."
        )
    first = rows[start][1]
    # The header is the row above the data. Any title is above that.
    has_header = start > 0 and sum(map(bool, rows[start - 1][1])) > 1
    header = rows[start - 1][1] if has_header else [str(number + 1) for number in range(len(first))]
    paths = [name for name, cell in zip(header, first, strict=False) if _is_image(cell)]
    candidates = paths if len(paths) == 1 else known_columns(paths, IMAGE_COLUMNS)
    image_column = choose_column(header, candidates, "image_column", settings.image_column, str(file))
    others = [name for name in header if name and name != image_column]
    candidates = known_columns(others, LABEL_COLUMNS) or others
    label_column = choose_column(header, candidates, "label_column", settings.label_column, str(file))
    for line, cells in rows[start:]:
        if any(cells[len(header) :]):
            raise InputError(f"{file}:{line} has more cells than the header. Put quotes around any that hold a comma.")
        if cells != header:
            values = dict(zip(header, cells, strict=False))
            image = _locate(file, values.get(image_column, ""), line)
            yield image, as_label(values.get(label_column), f"{file}:{line}")


def _is_image(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES) or (
        cell.startswith("http") and cell.lower().partition("?")[0].endswith(SUFFIXES)
    )


def _rows(text: str, name: str) -> list[Row]:
    """Rows that are not blank. The separator is the one that best sets paths apart from other cells."""

    def parse(sample: str, separator: str) -> list[Row]:
        reader = csv.reader(io.StringIO(sample), delimiter=separator, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise InputError(f"{name}:{reader.line_num}: {error}. Check its quotes.") from None
        return [(line, cells) for line, cells in rows if any(cells)]

    def fit(separator: str) -> int:
        return sum(len(cells) > 1 and any(map(_is_image, cells)) for _, cells in parse(text[:20_000], separator))

    return parse(text, max("\t;,|", key=fit))


def _locate(listing: Source, path: str, line: int) -> Source:
    """Paths start from the CSV's folder, or else from the current one."""
    path = path.replace("\\", "/")
    beside = listing.location.parent / path
    if "://" in path or not listing.location.is_local:
        return Source(Location.of(path) if "://" in path else beside, path)
    for location in [Location.of(path)] if os.path.isabs(path) else [Location.of(beside.url), Location.of(path)]:
        if os.path.isfile(location.url):
            return Source(location, path)
    raise InputError(
        f"{listing}:{line}: there is no image {path!r}. Paths start from the CSV's folder; correct the row."
    )
