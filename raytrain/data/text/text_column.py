"""Finds the column that holds the text: one for each file, folder or pattern that is named, from all its records."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from raytrain.data.files.records.formats import find_column
from raytrain.data.files.records.segment import Reject, Segment
from raytrain.data.text.documents import NO_HEADER, column_list, records_of
from raytrain.errors import InputError

_USUAL_NAMES = ("text", "content", "contents", "raw_content", "body", "document", "article", "sentence", "code")
_OFTEN_IDS = ("document", "article", "sentence", "code")
_CELLS_COMPARED = 1000
_SENTENCE = re.compile(r"[.!?…。！？]\W?$|\S\s+\S+\s+\S+\s+\S")


def measure_columns(segment: Segment, reject: Reject) -> Counter[str]:
    """How much text each column holds. That is 0 only if none of its values is text."""
    sizes: Counter[str] = Counter()

    def choose(columns: Sequence[str], texts: Sequence[str]) -> Sequence[str]:
        sizes.update({name: 1 if name in texts else 0 for name in columns})
        return texts

    cells: list[str] = []
    for _, values in records_of(segment, choose, reject):
        sizes.update({name: len(value) + 1 if isinstance(value, str) else 0 for name, value in values.items()})
        if sizes["text"]:  # No later record can change the choice.
            break
        if len(sizes) == 1 and len(cells) < _CELLS_COMPARED:
            cells += (str(value).strip()[:80] for value in values.values())
    if segment.format == "csv" and len(sizes) == 1 and not _is_header(next(iter(sizes)), cells, segment):
        return Counter({NO_HEADER: sizes.total()})
    return sizes


def _is_header(first: str, below: list[str], segment: Segment) -> bool:
    """Whether a CSV's only column starts with a header, which no separator or type sets apart."""
    are_phrases = 2 * sum(" " in cell for cell in below) > len(below)
    if _usual_column([first]) or (are_phrases and re.fullmatch("[a-z_0-9]+", first)):
        return True
    if _SENTENCE.search(first) and not _usual_column(below[:3]):
        return False
    raise InputError(
        f"{segment.file} has one column, and its first row, {first!r:.80}, may be the header or the first text. "
        "Name the header with data.text_column, or add a first row that says text. Remove any title above it."
    )


def choose_columns(sources: dict[str, Counter[str]]) -> dict[str, str]:
    """Picks the text column of each name in the config, from its columns' sizes.

    Names may differ in their columns, but none may take a column that another passes over.
    """
    chosen = {name: _choose(name, sizes) for name, sizes in sources.items()}
    name_by_column = {column: name for name, column in chosen.items()}
    for column, name in name_by_column.items():
        for other, sizes in sources.items():
            if find_column(column, sizes) not in (None, chosen[other]):
                raise InputError(
                    f"The text seems to be {column!r} in {name}, but {chosen[other]!r} in {other}, which has both. "
                    "Set data.text_column."
                )
    return chosen


def _usual_column(columns: Collection[str]) -> str | None:
    """The column that has the most usual name for text, if any has one."""
    return next(filter(None, (find_column(name, columns) for name in _USUAL_NAMES)), None)


def _choose(source: str, sizes: Counter[str]) -> str:
    """Takes the column with a usual name, or else the only one with text."""
    texts = list(+sizes)
    if usual := _usual_column(sizes):
        # A name that may also stand for an id counts only on the column with the most text.
        needed = max(sizes.values()) if usual.strip().lower() in _OFTEN_IDS else min(1, len(texts))
        if sizes[usual] >= needed:
            return usual
    elif len(texts) == 1 or not sizes:
        return next(iter(texts), "text")
    example = "\\n".join(f"{{{name:.40}}}" for name in texts[:2])
    joined = f', or join several with data.template="{example}"' if texts else ""
    raise InputError(
        f"{source} does not show which column holds the text. Set data.text_column to one of "
        f"{column_list(texts or sizes)}{joined}. A CSV's first row must name its columns."
    )
