"""The documents in a segment: its records, through a column or a template; or its lines."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from raytrain.config.data import TokenSettings
from raytrain.data.records.formats import find_column, read_records
from raytrain.data.records.segment import Segment
from raytrain.data.text import MAX_RECORD_CHARACTERS
from raytrain.data.tokenizers.base import Document
from raytrain.errors import InputError

_USUAL_COLUMNS = ("text", "content", "contents", "raw_content", "body", "document", "article", "sentence", "code")


class BadRecord(Exception):
    pass


class RecordDocuments:
    def __init__(
        self, segment: Segment, settings: TokenSettings, tally: Counter[str], column: str | None = None
    ) -> None:
        """`column` is given for a segment that does not start its file."""
        self._segment, self._settings, self._tally = segment, settings, tally
        self.column = settings.text_column or column
        self.first_problem: str | None = None
        self._parts = settings.template_parts()
        self._chosen = bool(column)

    def __iter__(self) -> Iterator[Document]:
        for number, values in read_records(self._segment, self._choose, self._reject):
            try:
                document = self._filled(values) if self._parts else Document(_text(values, str(self.column)))
            except BadRecord as problem:
                self._reject(number, str(problem))
                continue
            if document.text.strip() and document.trained != ():
                yield document
            else:
                self._tally["empty document"] += 1

    def _choose(self, columns: Sequence[str], texts: Sequence[str]) -> list[str]:
        named = [field for _, field in self._parts if field] or list(filter(None, [self.column]))
        found = [find_column(name, columns) for name in named]
        # In JSON Lines any one record may lack a field.
        is_lenient = self._segment.format == "jsonl" and (self._chosen or self._settings.bad_records == "skip")
        if None in found and not is_lenient:
            key, missing = "template" if self._parts else "text_column", named[found.index(None)]
            raise InputError(
                f"{self._segment.file} has no column {missing!r}. data.{key} may name: {', '.join(columns)}."
            )
        if named:
            return list(dict.fromkeys(filter(None, found)))
        usual = [column for name in _USUAL_COLUMNS if (column := find_column(name, columns))]
        if not usual and len(texts) != 1:
            example = "\\n".join(f"{{{name}}}" for name in texts[:2])
            joined = f', or join several with data.template="{example}"' if texts else ""
            raise InputError(
                f"{self._segment.file} does not show which column holds the text. "
                f"Set data.text_column to one of {', '.join(texts or columns)}{joined}."
            )
        self.column = (usual or texts)[0]
        return [self.column]

    def _filled(self, values: dict[str, Any]) -> Document:
        text, trained, filled = "", [], False
        for literal, field in self._parts:
            text += literal
            if field and (value := _text(values, field)):
                if field in self._settings.loss_on and value.strip():
                    trained.append((len(text), len(text) + len(value)))
                text, filled = text + value, filled or not value.isspace()
        return Document(text if filled else "", tuple(trained) if self._settings.loss_on else None)

    def _reject(self, number: int, problem: str) -> None:
        if self._settings.bad_records == "stop":
            raise InputError(f"{self._segment.where(number)}: {problem}. Mend it, or set data.bad_records=skip.")
        self._tally["bad record"] += 1
        if self.first_problem is None:  # The line of a later segment would take a scan to find.
            self.first_problem = (
                f"{self._segment.file if self._segment.start else self._segment.where(number)}: {problem}"
            )


def _text(values: dict[str, Any], name: str) -> str:
    if (column := name if name in values else find_column(name, list(values))) is None:
        raise BadRecord(f"this record has no {name!r}")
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
