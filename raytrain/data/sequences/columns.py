"""Finds the columns that hold a file's texts and their answers, and whether a CSV has a header."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from raytrain.config.section import SettingError, suggestion
from raytrain.config.sequences import TextsSettings
from raytrain.data.files.records.formats import find_column
from raytrain.data.files.records.segment import Record, Reject, Segment
from raytrain.data.files.records.separated import read_csv, read_rows
from raytrain.data.tables.cells import classified
from raytrain.data.text.documents import column_list, records_of
from raytrain.errors import InputError

_SAMPLE_ROWS = 1000
_ID = re.compile(r"(.*[\W_])?q?(id|idx|index|uid|guid|uuid|url)\d?|unnamed.*", re.IGNORECASE)
_USUAL_TEXTS = (
    ("sentence1", "sentence2"),
    ("sentence_a", "sentence_b"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    *((name,) for name in ("text", "sentence", "source", "input", "article", "document")),
)
_USUAL_ANSWERS = {
    "classes": ("label", "labels", "class", "category", "sentiment", "target"),
    "numbers": ("label", "score", "target", "rating"),
    "texts": ("target", "summary", "output", "answer", "translation", "response", "completion", "highlights"),
}

Sample = dict[str, list[Any]]
"""The first cells of each column."""


def read_rows_of(segment: Segment, named: Sequence[str], reject: Reject) -> Iterator[Record]:
    """Reads a file's records. If it is a CSV without a header, its columns are named 0, 1 and so on."""
    if segment.format == "csv" and (width := _width_without_header(segment, named)):
        return read_csv(segment, lambda columns, _: columns, reject, list(map(str, range(width))))
    return records_of(segment, lambda columns, _: columns, reject)


def named_columns(settings: TextsSettings) -> list[str]:
    return list(filter(None, [*(settings.text_column or ()), settings.label_column, settings.target_column]))


def choose_columns(segment: Segment, settings: TextsSettings) -> tuple[list[str], str]:
    """Returns the columns of the texts and that of the answers: as the settings say, or else by names and cells."""
    sample = _sample(segment, named_columns(settings))
    texts = [_named(name, "text_column", sample, segment) for name in settings.text_column or ()]
    key = "target_column" if settings.answers == "texts" or settings.target_column else "label_column"
    given = settings.label_column or settings.target_column
    answer = _named(given, key, sample, segment) if given else None
    free = {name: cells for name, cells in sample.items() if name not in (*texts, answer) and not _ID.fullmatch(name)}
    suitable = [name for name, cells in free.items() if settings.answers != "numbers" or _are_numbers(cells)]
    usual = (find_column(name, suitable) for name in _USUAL_ANSWERS[str(settings.answers)])
    answer = answer or next(filter(None, usual), None)
    free.pop(answer or "", None)
    if not answer and not texts and settings.answers == "texts" and len(free) == 2:
        first, second = free
        return [first], second
    texts = texts or _text_columns(free, segment, pairs=settings.answers != "texts")
    if answer in texts:
        raise SettingError(key, f"is {answer}, which is a text column too. Name another.")
    others = {name: cells for name, cells in free.items() if name not in texts}
    return texts, answer or _answer_column(others, str(settings.answers), key, segment, sample)


def _sample(segment: Segment, named: Sequence[str]) -> Sample:
    with contextlib.closing(read_rows_of(segment, named, lambda *_: None)) as records:  # type: ignore[type-var]
        rows = [row for _, row in itertools.islice(records, _SAMPLE_ROWS)]
    if not rows:
        raise InputError(f"{segment.file} has no rows that can be read as {segment.format}. Name a file with some.")
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _named(name: str, key: str, sample: Sample, segment: Segment) -> str:
    if (column := find_column(name, sample)) is None:
        raise SettingError(key, f"is {name!r}, and {segment.file} has no such column. {suggestion(name, sample)}")
    return column


def _text_columns(free: Sample, segment: Segment, pairs: bool) -> list[str]:
    for names in _USUAL_TEXTS:
        columns = [column for name in names if (column := find_column(name, free))]
        if len(columns) == len(names) and all(_share(free[column], "name") > 0.5 for column in columns):
            return columns
    texts = [name for name, cells in free.items() if _share(cells, "name") > 0.5 and not _repeats(cells)]
    if len(texts) > 1:
        texts = [name for name in texts if _are_phrases(free[name])]
    if not 1 <= len(texts) <= 1 + pairs:
        raise InputError(
            f"{segment.file} does not show which column holds the text. Set data.text_column to one of "
            f"{column_list(texts or free)}, or to [FIRST,SECOND] for pairs."
        )
    return texts


def _answer_column(others: Sample, answers: str, key: str, segment: Segment, sample: Sample) -> str:
    """Takes the only column that is left, or else the only one whose cells suit the task."""
    suits = {
        "numbers": _are_numbers,
        "classes": lambda cells: _repeats(cells) and not _share(cells, "decimal", "comma"),
        "texts": _are_phrases,
    }[answers]
    candidates = list(others) if len(others) == 1 else [name for name, cells in others.items() if suits(cells)]
    if len(candidates) != 1:
        raise InputError(
            f"{segment.file} does not show which column holds the {answers} to learn. Set data.{key} to one of "
            f"{column_list(candidates or sample)}."
        )
    return candidates[0]


def _width_without_header(segment: Segment, named: Sequence[str]) -> int:
    """Returns a CSV's number of columns if its first row is like those below it, and otherwise 0."""
    with contextlib.closing(read_rows(segment, lambda *_: None)) as parsed:  # type: ignore[type-var]
        rows = [[cell.strip() for cell in cells] for _, cells in itertools.islice(parsed, _SAMPLE_ROWS)]
    if not rows:
        return 0
    first = rows[0]
    is_numbered = list(filter(None, first)) == list(map(str, range(len(first) - first.count(""))))
    if is_numbered or any(find_column(name, first) for name in named if not name.isdecimal()):
        return 0
    below = [row for row in rows if row != first and len(row) == len(first)]
    columns = list(zip(first, map(list, zip(*below, strict=True)), strict=False))
    # Numbers tell best, then labels that repeat, and texts least.
    votes = (
        [_are_numbers([top]) for top, cells in columns if _are_numbers(cells)]
        or [top in cells for top, cells in columns if _repeats(cells)]
        or [len(top.split()) > 2 for top in first]
    )
    return len(first) if all(votes) else 0


def _share(cells: list[Any], *kinds: str) -> float:
    found = classified(cells)[1].tolist()
    return sum(map(found.count, kinds)) / max(1, len(found) - found.count("missing"))


def _are_numbers(cells: list[Any]) -> bool:
    return _share(cells, "whole", "decimal", "comma") > 0.5


def _repeats(cells: list[Any]) -> bool:
    """Whether a few short values fill the column, as labels do."""
    values = set(map(str, cells))
    return 2 * len(values) <= len(cells) and 2 * sum(len(value.split()) > 2 for value in values) <= len(values)


def _are_phrases(cells: list[Any]) -> bool:
    return 2 * sum(isinstance(cell, str) and (" " in cell.strip() or not cell.isascii()) for cell in cells) > len(cells)
