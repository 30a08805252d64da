"""Reads records from CSV, and finds each file's separator, header and quoting."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from raytrain.data.files.decoding import MAX_RECORD_CHARACTERS, lines_of, too_long
from raytrain.data.files.records.segment import Choose, Record, Reject, Segment
from raytrain.errors import InputError

Row = tuple[int, list[str]]
"""The number of a row's first line, and its cells."""

TOO_MANY_CELLS = "this row has more cells than the header. A cell that holds the separator needs quotes"
_SAMPLE_LINES = 50
_MAX_TITLE_ROWS = 6
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
_QUOTED = re.compile(r' *"[^"]*+(?:""[^"]*+)*+" *')


def read_csv(segment: Segment, choose: Choose, reject: Reject, header: Sequence[str] = ()) -> Iterator[Record]:
    """Reads the rows below the header. Pass `header` for a file that has none."""
    rows = read_rows(segment, reject)
    number = 0
    if not header:
        number, header = next(rows, (0, []))
    header = [cell.strip() for cell in header]
    if names := [name for name in header if name]:
        _require_names(header, segment.where(number))
        choose(names, names)
    for number, cells in rows:
        if "".join(cells[len(header) :]).strip():
            reject(number, TOO_MANY_CELLS)
        elif any(header[len(cells) :]):
            reject(number, "this row has fewer cells than the header")
        # Files that were joined with `cat` repeat their header.
        elif len(header) == 1 or cells[0].strip() != header[0] or [cell.strip() for cell in cells] != header:
            yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def read_rows(segment: Segment, reject: Reject) -> Iterator[Row]:
    """The rows that are not blank, from the header on, or from the first row of a file that has none."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    with segment.opened() as text:
        sample = next(text(), "").split("\n")[:_SAMPLE_LINES]
        separators = "\t,;|" if _is_tsv(segment) else ",\t;|"
        if excel_hint := re.fullmatch('"?sep=(.)"?', sample[0], re.IGNORECASE):
            separators = excel_hint[1]
            sample[0] = ""
        separator = max(separators, key=lambda candidate: _try_separator(sample, candidate, segment)[0])
        _, (header_line, header) = _try_separator(sample, separator, segment)
        # A space after the separator belongs to the cell, unless the header has one too.
        dialect = {"delimiter": separator, "skipinitialspace": f"{separator} " in sample[header_line - 1]}

        def rows(quoting: int) -> Iterator[Row]:
            return _rows(lines_of(text(), segment.where), header_line, segment, quoting=quoting, **dialect)

        quoting = csv.QUOTE_MINIMAL if separator in ",;" else _find_quoting(rows, len(header), segment)
        for number, cells in rows(quoting):
            if not cells:
                reject(number, 'its quotes do not pair up. Write a quote within a cell as ""')
            elif "".join(cells).strip() or (len(header) == 1 and cells == [""]):  # The latter is one empty cell.
                yield number, cells


def _is_tsv(segment: Segment) -> bool:
    return ".tsv" in segment.file.relative.lower()


def _rows(lines: Iterable[str], first: int, segment: Segment, **dialect: Any) -> Iterator[Row]:
    """Parses the rows from line `first` on. Each line of a row whose quotes do not pair up comes with no cells."""
    length = 0

    def limited() -> Iterator[str]:
        nonlocal length
        for line in itertools.islice(lines, first - 1, None):
            length += len(line) + 1
            if length > MAX_RECORD_CHARACTERS + 1:
                raise too_long(segment.where(number))
            yield f"{line}\n"

    reader = csv.reader(limited(), strict=True, **dialect)
    while True:
        number = first + reader.line_num
        length = 0
        try:
            if cells := next(reader):
                yield number, cells
        except StopIteration:
            return
        except csv.Error:
            yield from ((line, []) for line in range(number, first + reader.line_num))


def _try_separator(sample: list[str], separator: str, segment: Segment) -> tuple[int, Row]:
    """Returns how many rows this separator cuts into as many cells as the header, and that header."""
    quoting = csv.QUOTE_NONE if separator == "\t" and _is_tsv(segment) else csv.QUOTE_MINIMAL
    parsed = _rows(sample, 1, segment, delimiter=separator, quoting=quoting, skipinitialspace=True)
    rows = [(line, cells) for line, cells in parsed if not cells or "".join(cells).strip()]
    if not rows:
        return 0, (1, [""])
    # A title fills only its first cell. Further down, a separator may be only part of the text.
    header = next((row for row in rows[:_MAX_TITLE_ROWS] if "".join(row[1][1:]).strip()), rows[0])
    count = sum(len(cells) == len(header[1]) > 1 for _, cells in rows)
    most_rows_agree = 2 * count > len(rows) and (len(rows) > 4 or separator != ",")
    if len(rows[0][1]) > 1 or most_rows_agree:
        return count, header
    return 0, rows[0]


def _find_quoting(rows: Callable[[int], Iterator[Row]], width: int, segment: Segment) -> int:
    """Decides from the whole file whether its quotes enclose cells. Between tabs or bars they are often just text."""
    if all('"' not in cell or _QUOTED.fullmatch(cell) for _, cells in rows(csv.QUOTE_NONE) for cell in cells):
        return csv.QUOTE_MINIMAL
    # Each reading's rows, counted by whether they have the header's width.
    bare = Counter(len(cells) == width for _, cells in rows(csv.QUOTE_NONE))
    quoted = Counter(len(cells) == width for _, cells in rows(csv.QUOTE_MINIMAL))
    # With more columns, it is no chance that each line within the quotes has the cells of a whole row.
    if bare[False] == quoted[False] and bare != quoted and width < 3:
        raise InputError(
            f"{segment.file} has {bare[True]:,} rows if its quotes are text, and {quoted[True]:,} if they enclose "
            "cells of several lines. Save it with commas and quotes as .csv, or as JSON Lines."
        )
    return csv.QUOTE_MINIMAL if quoted[False] < bare[False] else csv.QUOTE_NONE


def _require_names(header: list[str], where: str) -> None:
    """Refuses a header that repeats a name, or that looks like a row of data."""
    for name, times in Counter(filter(None, header)).items():
        if times > 1:
            raise InputError(f"{where}: the header has {name!r:.80} twice. The first row must name each column once.")
    numbers = [float(name.replace(",", ".")) for name in header if _NUMBER.fullmatch(name)]
    if len(numbers) == len(header):
        are_names = len(numbers) > 1 and numbers == list(range(len(numbers)))  # As pandas names them.
    else:  # Such as years, or wavelengths.
        are_names = all(map(float.is_integer, numbers)) or (len(numbers) > 2 and numbers == sorted(numbers))
    if not are_names:
        raise InputError(
            f"{where}: this row holds numbers, so it may be data and not a header. "
            "Add a row above it that names the columns, or begin each name with a letter."
        )
