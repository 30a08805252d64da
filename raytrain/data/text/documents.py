"""Reads the documents in a chunk: its records, through a column or a template, or else its lines."""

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
from raytrain.data.text.parts import Chunk
from raytrain.data.text.tokenizers.base import Document
from raytrain.errors import InputError

NO_HEADER = "(a column without a header)"
# The reasons for which something is skipped.
BAD_RECORD = "bad record"
BLANK_LINE = "blank line"
EMPTY_DOCUMENT = "empty document"


class BadRecord(Exception):
    """One record cannot be made into a document, for the reason given."""


def records_of(segment: Segment, choose: Choose, reject: Reject) -> Iterator[Record]:
    """Like `read_records`, but reads JSON Lines in one pass, since each of its records names its own columns."""
    if segment.format == "jsonl":
        return read_objects(segment.text(), segment, reject)
    return read_records(segment, choose, reject)


def column_list(columns: Iterable[str]) -> str:
    return ", ".join(name[:40] for name in itertools.islice(columns, 30))


class RecordDocuments:
    """Yields a document for each record of a chunk, and counts the empty and the bad records that it skips."""

    def __init__(self, chunk: Chunk, settings: TokenSettings) -> None:
        self._segment = chunk.segment
        self._column = str(chunk.column)
        self._settings = settings
        self._template = settings.template_parts()
        self.skipped: Counter[str] = Counter()
        self.first_problem: str | None = None

    def __iter__(self) -> Iterator[Document]:
        if self._column == NO_HEADER:
            records = read_csv(self._segment, self._choose, self.reject, [NO_HEADER])
        else:
            records = records_of(self._segment, self._choose, self.reject)
        for number, values in records:
            try:
                document = self._filled(values) if self._template else Document(self._text(values, self._column))
            except BadRecord as problem:
                self.reject(number, str(problem))
                continue
            # Blank records can be kept, because a hub publishes WikiText with a record for each line.
            if (document.text.strip() or self._settings.keep_blank_lines) and document.trained != ():
                yield document
            else:
                self.skipped[EMPTY_DOCUMENT] += 1

    def reject(self, number: int, problem: str) -> None:
        """Stops at a bad record or counts it, as `data.bad_records` says."""
        segment = self._segment
        if self._settings.bad_records == "stop":
            raise InputError(f"{segment.where(number)}: {problem}. Mend it, or set data.bad_records=skip.")
        self.skipped[BAD_RECORD] += 1
        if self.first_problem is None:
            # The line of a later segment would take a scan to find.
            where = segment.file if segment.start else segment.where(number)
            self.first_problem = f"{where}: {problem}"

    def _choose(self, columns: Sequence[str], _: Sequence[str]) -> list[str]:
        wanted = [field for _, field in self._template if field] or [self._column]
        found = []
        for name in wanted:
            if (column := find_column(name, columns)) is None:
                raise InputError(f"{self._segment.file} {self._lacks(name, columns)}.")
            found.append(column)
        return list(dict.fromkeys(found))

    def _lacks(self, name: str, columns: Iterable[str]) -> str:
        key = "template" if self._template else "text_column"
        return f"has no column {name!r}. data.{key} may name: {column_list(columns)}"

    def _filled(self, values: dict[str, Any]) -> Document:
        """Fills in the template. The document is empty if all the record's values are blank."""
        text = ""
        trained = []
        has_text = False
        for literal, field in self._template:
            text += literal
            value = self._text(values, field) if field else ""
            if value and not value.isspace():
                has_text = True
                if field in self._settings.loss_on:
                    trained.append((len(text), len(text) + len(value)))
            text += value
        return Document(text if has_text else "", tuple(trained) if self._settings.loss_on else None)

    def _text(self, values: dict[str, Any], name: str) -> str:
        """One value of a record as text, with its line ends as in plain text. A missing value is empty."""
        column = name if name in values else find_column(name, values)
        if column is None:
            raise BadRecord(f"this record {self._lacks(name, values)}")
        value = values[column]
        if not isinstance(value, str):
            if isinstance(value, bool | list | dict | bytes):
                raise BadRecord(f"its {column!r} is a {type(value).__name__}, not text")
            return "" if value is None or value != value else str(value)  # Only NaN differs from itself.
        if len(value) > MAX_RECORD_CHARACTERS:
            raise BadRecord(f"its {column!r} is over {MAX_RECORD_CHARACTERS:,} characters long")
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError as error:
                raise BadRecord(f"its {column!r} has half of a surrogate pair at character {error.start + 1}") from None
        return value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value


def lines_or_streams(pieces: Iterable[str], longest: int) -> Iterator[str | Iterator[str]]:
    """Yields each line without its end. One over `longest` comes as a stream, to be read before the next line."""
    source = iter(pieces)
    rest = ""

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
