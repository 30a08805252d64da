"""Reads records from JSON Lines, or from a JSON array of objects that is small enough to read whole."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from raytrain.data.files.decoding import MAX_RECORD_CHARACTERS, lines_of
from raytrain.data.files.records.segment import Choose, Record, Reject, Segment
from raytrain.errors import InputError

_BETWEEN_ITEMS = re.compile(r"[\s,]*")


def read_json(segment: Segment, choose: Choose, reject: Reject) -> Iterator[Record]:
    """Reads the file twice, because its columns are the keys of all its records."""
    with segment.opened() as text:
        records = read_objects(text(), segment, lambda *_: None)
        if keys := dict.fromkeys(key for _, values in records for key in values):
            choose(list(keys), [])
        yield from read_objects(text(), segment, reject)


def read_objects(pieces: Iterator[str], segment: Segment, reject: Reject) -> Iterator[Record]:
    """Reads the records in one pass. A bare string counts as a record with the one column `text`."""
    for number, value in _values(pieces, segment, reject):
        if isinstance(value, dict):
            yield number, value
        elif isinstance(value, str):
            yield number, {"text": value}
        else:
            reject(number, "this is not a JSON object")


def _values(pieces: Iterator[str], segment: Segment, reject: Reject) -> Iterator[tuple[int, Any]]:
    first = next(pieces, "")
    everything = itertools.chain([first], pieces)
    if segment.stop is None and first.lstrip().startswith("["):
        yield from _array(everything, segment)
        return
    for number, line in enumerate(lines_of(everything, segment.where), 1):
        if line and not line.isspace():
            try:
                yield number, json.loads(line)
            except json.JSONDecodeError as error:
                reject(number, f"this line is not JSON: {error.msg} at character {error.colno}")
            except (ValueError, RecursionError):
                reject(number, "this line is not JSON: it is too deep or too long")


def _array(pieces: Iterable[str], segment: Segment) -> Iterator[tuple[int, Any]]:
    """Numbers each item by the line that it starts on, or by its place if the array is all on one line."""
    text = ""
    for piece in pieces:
        text += piece
        if len(text) > MAX_RECORD_CHARACTERS:
            raise InputError(f"{segment.file} is one JSON array, and too large to read whole. Save it as JSON Lines.")
    try:
        items = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{segment.where(getattr(error, 'lineno', 1))}: this is not a JSON array: "
            f"{getattr(error, 'msg', 'it is too deep')}. Save one JSON object on each line."
        ) from None
    if "\n" not in text.strip():
        return enumerate(items, 1)
    return zip(_first_lines(text), items, strict=False)


def _first_lines(array: str) -> Iterator[int]:
    decoder = json.JSONDecoder()
    line = 1
    start = 0
    end = array.index("[") + 1
    while (gap := _BETWEEN_ITEMS.match(array, end)) and array[gap.end()] != "]":
        line += array.count("\n", start, gap.end())
        start = gap.end()
        yield line
        end = decoder.raw_decode(array, start)[1]
