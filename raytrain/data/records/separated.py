"""CSV, under any of the usual separators."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from raytrain.data.records.segment import Choose, Record, Reject, Segment
from raytrain.data.text import MAX_RECORD_CHARACTERS, lines_of, too_long
from raytrain.errors import InputError

Row = tuple[int, list[str]]
"""Its first line, and its cells."""

_SAMPLE_LINES = 50
_MOST_TITLES = 8
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
_QUOTED = re.compile(r' *"[^"]*+(?:""[^"]*+)*+" *')


def read_csv(segment: Segment, choose: Choose, reject: Reject, header: Sequence[str] = ()) -> Iterator[Record]:
    """`header` is for a file that has none."""
    rows = read_rows(segment, reject, titles=False)
    number, header = (0, header) if header else next(rows, (0, []))
    header = [cell.strip() for cell in header]
    if names := [name for name in header if name]:
        _require_names(header, segment.where(number))
        choose(names, names)
    for number, cells in rows:
        if any(map(str.strip, cells[len(header) :])):
            reject(number, "this row has more cells than the header. A cell that holds the separator needs quotes")
        elif any(header[len(cells) :]):
            reject(number, "this row has fewer cells than the header")
        # Files that were joined with `cat` repeat their header.
        elif len(header) == 1 or cells[0].strip() != header[0] or [cell.strip() for cell in cells] != header:
            yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def read_rows(segment: Segment, reject: Reject, titles: bool = True) -> Iterator[Row]:
    """Every row that is not blank, the header too. `titles` keeps those above it that fill only their first cell."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    with segment.opened() as text:
        sample = next(text(), "").split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
        hint = re.fullmatch('"?sep=(.)"?', sample[0], re.IGNORECASE)  # Excel's, which is no row.
        sample = sample[bool(hint) :]
        readings = [(each, csv.QUOTE_MINIMAL) for each in (hint[1] if hint else ",\t;|")]
        if ".tsv" in segment.file.relative.lower():
            readings.insert(0, ("\t", csv.QUOTE_NONE))
        _, width, separator = max((_fit(sample, *each, segment) for each in readings), key=lambda fit: fit[0])
        # A space after the separator belongs to the cell, unless the header has one too.
        is_padded = f"{separator} " in next((line for line in sample if separator in line), "")

        def rows(reject: Reject, quoted: bool) -> Iterator[Row]:
            lines = lines_of(text(), segment.where)
            quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
            found = _rows(lines, segment, reject, delimiter=separator, quoting=quoting, skipinitialspace=is_padded)
            # In a single column, "" is a row whose cell is empty.
            filled = (row for row in found if any(map(str.strip, row[1])) or (width == 1 and row[1] == [""]))
            return itertools.islice(filled, bool(hint), None)

        found = rows(reject, separator in ",;" or _is_quoted(rows, width, segment))
        if not titles and width > 1:
            top = list(itertools.islice(found, _MOST_TITLES + 1))
            yield from list(itertools.dropwhile(lambda row: not any(map(str.strip, row[1][1:])), top)) or top
        yield from found


def _rows(lines: Iterable[str], segment: Segment, reject: Reject, **dialect: Any) -> Iterator[Row]:
    def limited() -> Iterator[str]:
        nonlocal length
        for line in lines:
            if (length := length + len(line) + 1) > MAX_RECORD_CHARACTERS + 1:
                raise too_long(segment.where(number))
            yield f"{line}\n"

    reader = csv.reader(limited(), strict=True, **dialect)
    while True:
        number = reader.line_num + 1
        length = 0
        try:
            yield number, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # An open quote takes the lines below it along.
            for line in range(number, reader.line_num + 1):
                reject(line, f'its quotes do not pair up ({error}). Write a quote within a cell as ""')


def _fit(sample: list[str], separator: str, quoting: int, segment: Segment) -> tuple[int, int, str]:
    """How many rows are as wide as the first that this separator cuts; that width; and the separator."""
    rows = _rows(sample, segment, lambda *_: None, delimiter=separator, quoting=quoting, skipinitialspace=True)
    widths = [len(cells) for _, cells in rows if any(map(str.strip, cells))]
    # A header comes within the first rows. Further down, a separator may be only part of the text.
    wide = next((width for width in widths[:4] if width > 1), 1)
    count = widths.count(wide)
    has_title = 2 * count > len(widths) and (len(widths) > 4 or separator == "\t")
    return (count, wide, separator) if wide > 1 and (widths[0] > 1 or has_title) else (0, 1, separator)


def _is_quoted(rows: Callable[[Reject, bool], Iterator[Row]], width: int, segment: Segment) -> bool:
    """Many corpora between tabs or bars have no quoting, and their quotes are text. The whole file decides."""
    loose = (number for number, cells in rows(lambda *_: None, False) if any(map(_has_loose_quote, cells)))
    if (line := next(loose, None)) is None:
        return True
    (bare, bare_faults), (quoted, quoted_faults) = (_tally(rows, each, width) for each in (False, True))
    if bare_faults == quoted_faults and bare != quoted and width < 3:
        raise InputError(
            f"{segment.where(line)}: its quotes may be text, in {bare:,} rows, or may enclose cells of several lines, "
            f"in {quoted:,}. Save the file with commas and quotes as .csv, or as JSON Lines."
        )
    return quoted_faults < bare_faults


def _has_loose_quote(cell: str) -> bool:
    return '"' in cell and not _QUOTED.fullmatch(cell)


def _tally(rows: Callable[[Reject, bool], Iterator[Row]], quoted: bool, width: int) -> tuple[int, int]:
    """How many rows have this width under one reading, and how many have not."""
    fits = Counter[bool]()
    for _, cells in rows(lambda *_: fits.update([False]), quoted):
        fits[len(cells) == width] += 1
    return fits[True], fits[False]


def _require_names(header: list[str], where: str) -> None:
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
