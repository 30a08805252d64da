"""The rules for labels that images and tables share: how one is spelt, and when it is not a class."""

import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from raytrain.data.notes import Note
from raytrain.errors import InputError

NO_LABEL = "-1"


def as_name(value: object) -> str:
    """Normalises a label, so that 3, 3.0 and "3" are one name, as are texts that look the same. No value gives ''."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    text = " ".join(unicodedata.normalize("NFC", text).split())
    whole = re.fullmatch(r"\+?([-−]?(0|[1-9]\d*))(\.0+|,00?)?", text)
    return whole[1].replace("−", "-") if whole else text


def declared_classes(schema: Any, column: str) -> list[str] | None:
    """The names of a Hugging Face `ClassLabel`, from an Arrow schema."""
    try:
        return list(map(str, json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]))
    except (TypeError, KeyError, ValueError):
        return None


def minus_one_is_a_class(names: Collection[str], where: str) -> bool:
    """-1 usually marks a row without a label. It is a class only beside +1 alone, or on a scale that goes lower."""
    if set(names) == {NO_LABEL, "0", "1"}:
        raise InputError(
            f"{where} has the labels -1, 0 and 1, where -1 may be a class or mark the rows without one. "
            "Remove those rows, or give the three classes names."
        )
    return set(names) == {NO_LABEL, "1"} or "-2" in names


def require_single_labels(places: Mapping[str, str], setting: str) -> None:
    """Refuses a label that looks like several. `places` says where each label first occurs.

    Commas and spaces also occur within one name, so they count only if the parts occur in other labels.
    """
    uses = Counter(part for name in places for part in set(name.split(", ")))
    for name, place in places.items():
        words = set(re.split(r"[ +/&]+", name))
        phrases = set(name.split(", "))
        if (
            re.search(r"[;|]|,\S|^\[.* .*\]$", name)
            or (len(words) > 1 and all(word in places for word in words))
            or (len(phrases) > 1 and all(uses[phrase] > 1 for phrase in phrases))
        ):
            raise InputError(
                f"{place}: {name[:60]!r} looks like several labels, and a row has one class. Keep one label; "
                f"or, if each combination is a class, list {setting}."
            )


def note_unlabelled(count: int, what: str, split: str, note: Note) -> None:
    if count:
        note(f"Left {count:,} {what} out of data.{split}: -1 marks them as without a label.")


def note_look_alikes(owner: str, names: Iterable[str], note: Note) -> None:
    """Points out two names that differ only in case or form. They stay apart, since handwritten a and A do."""
    seen: dict[str, str] = {}
    for name in names:
        first = seen.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if first != name:
            note(
                f"{owner} has both {first!r} and {name!r}, which count as two names. If they are one, write it one way."
            )
            return
