"""Finds the files to predict for, and reads them as a stream of inputs. One that cannot be read says why."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from raytrain.config.section import SettingError, suggestion
from raytrain.data.files.records.formats import find_column, format_of
from raytrain.data.files.records.segment import Record, Reject
from raytrain.data.files.sources import WEB, Source, find_sources, is_clutter
from raytrain.errors import InputError, StorageError
from raytrain.storage.location import Location

_RESULT_COLUMNS = (
    "file",
    "row",
    "error",
    "class",
    "classes",
    "probability",
    "probabilities",
    "value",
    "text",
    "output",
)


class Input(NamedTuple):
    """One file, or one row of a file."""

    origin: dict[str, Any]
    """Its `file`, its `row` there, and the columns that are passed on."""
    content: Any = None
    error: str | None = None


def files_of(name: str, *preferences: Callable[[str], bool]) -> list[str]:
    """Lists the addresses that a file, a pattern or a folder stands for.

    Of a folder's files it takes those that suit the first preference which any does. There may be millions, so they
    are only strings.
    """
    root = Location.of(name)
    is_folder = not name.startswith((*WEB, "hf://")) and (root.info() or {}).get("type") == "directory"
    if not is_folder:
        try:
            return [source.location.url for source in find_sources({"predict": [name]})["predict"]]
        except SettingError as error:
            raise InputError(str(error)) from None
    start = len(root.url) + 1
    files = [file.url for file in root.files() if not is_clutter(file.url[start:])]
    for suits in preferences:
        if found := list(filter(suits, files)):
            return found
    raise InputError(f"{name} holds nothing that this model reads. Name files like those that it was trained on.")


def source_at(url: str) -> Source:
    return Source(
        Location(url), url.partition("?")[0].rpartition("/")[2] if url.startswith(WEB) else os.path.basename(url)
    )


def is_table(url: str) -> bool:
    return format_of(source_at(url)) != "text"


def shown(url: str) -> str:
    """Returns the name for a row. A byte that is not UTF-8 is written as an escape, which every format can hold."""
    return str(Location(url)).encode(errors="backslashreplace").decode()


def kept_name(column: str) -> str:
    """Returns the name under which a table's column is passed on, which is none that a result has."""
    return f"input_{column}" if column in _RESULT_COLUMNS else column


def problem_of(error: InputError, url: str) -> str:
    """Returns why an input is bad. A store that fails is no input's fault, and would fail all the rest."""
    if isinstance(error, StorageError) and "://" in url and not url.startswith(WEB):
        raise error
    return str(error).encode(errors="backslashreplace").decode()


def rows_of(
    url: str, read: Callable[[Reject], Iterator[Record]], where: Callable[[int], str], keep: Sequence[str]
) -> Iterator[Input]:
    """Yields a file's records, each with its place. A bad one takes its place in the count."""
    file = shown(url)
    rejected: list[str] = []
    count = 0

    def bad_rows() -> Iterator[Input]:
        nonlocal count
        while rejected:
            count += 1
            yield Input({"file": file, "row": count}, error=rejected.pop(0))

    try:
        for number, record in read(lambda line, problem: rejected.append(f"{where(line)}: {problem}.")):
            yield from bad_rows()
            count += 1
            kept = {kept_name(name): record.get(find_column(name, record) or name) for name in keep}
            yield Input({"file": file, "row": count, **kept}, Row(record, where(number)))
        yield from bad_rows()
    except InputError as error:
        yield from bad_rows()
        yield Input({"file": file}, error=problem_of(error, url))


class Row(NamedTuple):
    """A record's values, and its place in its file."""

    values: dict[str, Any]
    where: str


def require_columns(file: Source, wanted: Sequence[str], present: Sequence[str]) -> list[str]:
    """Returns what the file calls the wanted columns."""
    found = []
    for name in wanted:
        if (column := find_column(name, present)) is None:
            raise InputError(f"{file} has no column {name!r}. {suggestion(name, present)}")
        found.append(column)
    return list(dict.fromkeys(found))
