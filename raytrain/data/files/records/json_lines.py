"""JSON Lines, and a JSON array of objects that is small enough to read whole."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from raytrain.data.files.decoding import MAX_RECORD_CHARACTERS, lines_of
from raytrain.data.files.records.segment import Choose, Record, Reject, Segment
from raytrain.errors import InputError


def read_json(segment: Segment, choose: Choose, reject: Reject) -> Iterator[Record]:
    """The columns are the keys of all the records, so the file is read twice."""
    with segment.opened() as text:
        if keys := {key: None for _, values in read_objects(text(), segment, lambda *_: None) for key in values}:
            choose(list(keys), [])
        yield from read_objects(text(), segment, reject)


def read_objects(pieces: Iterator[str], segment: Segment, reject: Reject) -> Iterator[Record]:
    for number, value in _values(pieces, segment, reject):
        if isinstance(value, str | dict):
            yield number, {"text": value} if isinstance(value, str) else value
        else:
            reject(number, "this is not a JSON object")


def _values(pieces: Iterator[str], segment: Segment, reject: Reject) -> Iterator[tuple[int, Any]]:
    first = next(pieces, "")
    everything = itertools.chain([first], pieces)
    if segment.stop is None and first.lstrip().startswith("["):
        yield from enumerate(_array(everything, segment), 1)
        return
    for number, line in enumerate(lines_of(everything, segment.where), 1):
        if line and not line.isspace():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                place = f" at character {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
                reject(number, f"this line is not JSON: {getattr(error, 'msg', 'it is too deep or too long')}{place}")


def _array(pieces: Iterable[str], segment: Segment) -> list[Any]:
    text = ""
    for piece in pieces:
        if len(text := text + piece) > MAX_RECORD_CHARACTERS:
            raise InputError(f"{segment.file} is one JSON array, and too large to read whole. Save it as JSON Lines.")
    try:
        return list(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{segment.where(getattr(error, 'lineno', 1))}: this is not a JSON array: "
            f"{getattr(error, 'msg', 'it is too deep')}. Save one JSON object on each line."
        ) from None
