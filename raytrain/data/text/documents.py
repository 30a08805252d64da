"""The documents in a segment: its records, through a column or a template; or its lines."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from raytrain.config.data import TokenSettings
from raytrain.data.files.decoding import MAX_RECORD_CHARACTERS
from raytrain.data.files.records.formats import find_column, read_records
from raytrain.data.files.records.json_lines import read_objects
from raytrain.data.files.records.segment import Choose, Record, Reject, Segment
from raytrain.data.files.records.separated import read_csv
from raytrain.data.text.tokenizers.base import Document
from raytrain.errors import InputError

NO_HEADER = "(a column without a header)"


class BadRecord(Exception):
    """Says what is wrong with one record."""


def records_of(segment: Segment, choose: Choose, reject: Reject) -> Iterator[Record]:
    """Without the pass that finds the columns of JSON Lines, where each record names its own."""
    if segment.format == "jsonl":
        return read_objects(segment.text(), segment, reject)
    return read_records(segment, choose, reject)


def listed(columns: Iterable[str]) -> str:
    return ", ".join(name[:40] for name in itertools.islice(columns, 30))


class RecordDocuments:
    """A document for each record. Those that are empty, or bad and to be skipped, go into `tally`."""

    def __init__(self, segment: Segment, settings: TokenSettings, tally: Counter[str], column: str | None) -> None:
        """`column` is None under a template."""
        self._segment = segment
        self._settings = settings
        self._tally = tally
        self._column = column
        self._parts = settings.template_parts()
        self.first_problem: str | None = None

    def __iter__(self) -> Iterator[Document]:
        if self._column == NO_HEADER:
            records = read_csv(self._segment, self._choose, self.reject, [NO_HEADER])
        else:
            records = records_of(self._segment, self._choose, self.reject)
        for number, values in records:
            try:
                document = self._filled(values) if self._parts else Document(self._text(values, str(self._column)))
            except BadRecord as problem:
                self.reject(number, str(problem))
                continue
            # A hub publishes WikiText with a record for each line.
            if (document.text.strip() or self._settings.keep_blank_lines) and document.trained != ():
                yield document
            else:
                self._tally["empty document"] += 1

    def _choose(self, columns: Sequence[str], _: Sequence[str]) -> list[str]:
        named = [field for _, field in self._parts if field] or [str(self._column)]
        found = [find_column(name, columns) for name in named]
        if None in found:
            raise InputError(f"{self._segment.file} {self._lacks(named[found.index(None)], columns)}.")
        return list(dict.fromkeys(filter(None, found)))

    def _lacks(self, name: str, columns: Iterable[str]) -> str:
        return (
            f"has no column {name!r}. data.{'template' if self._parts else 'text_column'} may name: {listed(columns)}"
        )

    def _filled(self, values: dict[str, Any]) -> Document:
        text, trained, filled = "", [], False
        for literal, field in self._parts:
            text += literal
            if field and (value := self._text(values, field)):
                if field in self._settings.loss_on and value.strip():
                    trained.append((len(text), len(text) + len(value)))
                text, filled = text + value, filled or not value.isspace()
        return Document(text if filled else "", tuple(trained) if self._settings.loss_on else None)

    def reject(self, number: int, problem: str) -> None:
        if self._settings.bad_records == "stop":
            raise InputError(f"{self._segment.where(number)}: {problem}. Mend it, or set data.bad_records=skip.")
        self._tally["bad record"] += 1
        if self.first_problem is None:  # The line of a later segment would take a scan to find.
            self.first_problem = (
                f"{self._segment.file if self._segment.start else self._segment.where(number)}: {problem}"
            )

    def _text(self, values: dict[str, Any], name: str) -> str:
        if (column := name if name in values else find_column(name, list(values))) is None:
            raise BadRecord(f"this record {self._lacks(name, values)}")
        value = values[column]
        if not isinstance(value, str):
            if isinstance(value, bool | list | dict | bytes):
                raise BadRecord(f"its {column!r} is a {type(value).__name__}, not text")
            return "" if value is None or value != value else str(value)
        if len(value) > MAX_RECORD_CHARACTERS:
            raise BadRecord(f"its {column!r} is over {MAX_RECORD_CHARACTERS:,} characters long")
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError as error:
                raise BadRecord(f"its {column!r} has half of a surrogate pair at character {error.start + 1}") from None
        return value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value


def lines_or_streams(pieces: Iterable[str], longest: int) -> Iterator[str | Iterator[str]]:
    """Each line without its end. A longer one comes in pieces, which must be read before the next line."""
    source, rest = iter(pieces), ""

    def long_line() -> Iterator[str]:
        nonlocal rest
        while "\n" not in rest:
            yield rest
            rest = next(source)
        last, rest = rest.split("\n", 1)
        yield last

    for piece in source:
        rest += piece
        while True:
            *lines, rest = rest.split("\n")
            yield from lines
            if len(rest) <= longest:
                break
            yield long_line()
