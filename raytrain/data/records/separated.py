"""CSV with a header, under any of the usual separators."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

from raytrain.data.records.segment import Choose, Record, Reject, Segment
from raytrain.data.text import MAX_RECORD_CHARACTERS, lines_of
from raytrain.errors import InputError

_SAMPLE_LINES = 50
_SEPARATORS = ",\t;|"


def read_csv(segment: Segment, choose: Choose, reject: Reject) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    lines = (f"{line}\n" for line in lines_of(segment.text(), segment.where))
    sample = list(itertools.islice(lines, _SAMPLE_LINES))
    if sample and sample[0].lower().startswith("sep=") and len(sample[0]) == 6:  # Excel's hint.
        separator, sample[0] = sample[0][4], "\n"
    else:
        separator = max(_SEPARATORS, key=lambda each: _fit(sample, each))
    width = _fit(sample, separator)[1]
    header: list[str] = []
    for number, cells in _rows(itertools.chain(sample, lines), separator, reject):
        if not header:
            if width == 1 or sum(bool(cell.strip()) for cell in cells) > 1:  # Any title is above the header.
                header = _header(cells, segment.where(number))
                choose(names := [name for name in header if name], names)
        elif any(cell.strip() for cell in cells[len(header) :]):
            reject(number, f"this row has more cells than the header. A cell that holds {separator!r} needs quotes")
        elif any(header[len(cells) :]):
            reject(number, "this row has fewer cells than the header")
        elif cells[0].strip() != header[0] or [cell.strip() for cell in cells] != header:  # Files joined with `cat`.
            yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _rows(lines: Iterable[str], separator: str, reject: Reject) -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank, each with its first line."""
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
    while True:
        number = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            reject(number, f'its quotes do not pair up ({error}). Write a quote within a cell as ""')
            continue
        if any(cell.strip() for cell in cells):
            yield number, cells


def _fit(sample: list[str], separator: str) -> tuple[int, int]:
    """How many rows are as wide as the first that this separator cuts, and that width."""
    widths = [len(cells) for _, cells in _rows(sample, separator, lambda *_: None)]
    # A header comes within the first rows. Further down, a separator may be only part of the text.
    wide = next((width for width in widths[:4] if width > 1), 1)
    rows = Counter(widths)[wide]
    return (rows, wide) if wide > 1 and (widths[0] > 1 or 2 * rows > len(widths) > 4) else (0, 1)


def _header(cells: list[str], where: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    for name, times in Counter(names).items():
        if name and times > 1:
            raise InputError(f"{where}: the header has {name!r} twice. The first row must name each column once.")
    return names
