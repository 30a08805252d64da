"""The rules for labels that images and tables share: how one is spelt, when it is no class, and when several."""

import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from raytrain.data.arrays import Array
from raytrain.data.notes import Note
from raytrain.errors import InputError

NO_LABEL = "-1"
# The first set always separates labels. The others also occur within one name, so they need `data.multi_label`.
_SEPARATORS = (";|", ",", "+/&", " ")
_PLAINLY_SEVERAL = re.compile(r"[;|]|^\[.*[ ,].*\]$")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|true|false", re.IGNORECASE)
_BITS = {"0": False, "0.": False, "false": False, "1": True, "1.": True, "true": True}


@dataclass(frozen=True)
class MultiLabel:
    """This says that a row has any number of classes, and how its label gives them."""

    separators: str = _SEPARATORS[0]
    """The characters between the parts of a label that is not a list."""
    width: int = 0
    """If it is not 0, a label has this many parts: a 0 or a 1 for each class."""
    rows: int = 0
    """The number of training rows, which the classes' counts do not add up to."""

    @classmethod
    def from_json(cls, values: dict[str, Any] | None) -> "MultiLabel | None":
        return cls(values["separators"], values["width"], values["rows"]) if values else None

    def names(self, label: str, where: str) -> list[str]:
        """The classes that a label names. Those of a vector are named by their positions."""
        parts = _parts(label, self.separators)
        if not self.width or len(parts) < 2:
            return parts
        if len(parts) != self.width or not _are_bits(parts):
            raise InputError(f"{where}: {label[:60]!r} is not a 0 or a 1 for each of {self.width} classes. Correct it.")
        return [str(index) for index, part in enumerate(parts) if _BITS[part.lower()]]

    def classes(self, places: Mapping[str, str]) -> list[str]:
        """The classes that these labels name. `places` says where each label first occurs."""
        if self.width:
            return list(map(str, range(self.width)))
        names = {name for label, place in places.items() for name in self.names(label, place)}
        return sorted_names(names - {NO_LABEL})


def as_name(value: object) -> str:
    """Normalises a label, so that 3, 3.0 and "3" are one name, as are texts that look the same. No value gives ''."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    text = " ".join(unicodedata.normalize("NFC", text).split())
    whole = re.fullmatch(r"\+?([-−]?(0|[1-9]\d*))(\.0+|,00?)?", text)
    return whole[1].replace("−", "-") if whole else text


def sorted_names(names: Iterable[str]) -> list[str]:
    """Sorts classes: whole numbers by their value, and then the names."""
    return sorted(names, key=lambda name: (0, int(name)) if name.isdecimal() else (1, name))


def declared_classes(schema: Any, column: str) -> list[str] | None:
    """The names of a Hugging Face `ClassLabel`, or of a list of them, from an Arrow schema."""
    try:
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
        if isinstance(feature, list):
            (feature,) = feature
        return list(map(str, feature.get("feature", feature)["names"]))
    except (TypeError, KeyError, ValueError, AttributeError):
        return None


def minus_one_is_a_class(names: Collection[str], where: str) -> bool:
    """-1 usually marks a row without a label. It is a class only beside +1 alone, or on a scale that goes lower."""
    if set(names) == {NO_LABEL, "0", "1"}:
        raise InputError(
            f"{where} has the labels -1, 0 and 1, where -1 may be a class or mark the rows without one. "
            "Remove those rows, or give the three classes names."
        )
    return set(names) == {NO_LABEL, "1"} or "-2" in names


def find_multi_label(places: Mapping[str, str], wanted: bool | None) -> MultiLabel | None:
    """Decides whether rows have several classes, unless `data.multi_label` has, and finds how they are written.

    `places` says where each label first occurs. Labels that could be read in two ways are refused.
    """
    if wanted is False:
        return None
    if not wanted and not any(map(_PLAINLY_SEVERAL.search, places)):
        _require_single_labels(places)
        return None
    characters = set("".join(label for label in places if not _is_list(label)))
    choices = _SEPARATORS if wanted else ()
    separators = next((choice for choice in choices if characters & set(choice)), _SEPARATORS[0])
    rows = {label: _parts(label, separators) for label in places if label not in ("", NO_LABEL)}
    lengths = set(map(len, rows.values()))
    is_matrix = len(lengths) == 1 and min(lengths) > 1
    found = MultiLabel(separators, min(lengths) if is_matrix and all(map(_are_bits, rows.values())) else 0)
    for label, parts in rows.items():
        are_numbers = all(map(_NUMBER.fullmatch, parts))
        are_shares = is_matrix and any("." in part for part in parts)
        if "..." in parts or (are_numbers and not found.width and (are_shares or len(set(parts)) < len(parts))):
            raise InputError(
                f"{places[label]}: {label[:60]!r} is neither a list of classes nor a 0 or a 1 for each class. "
                "Write one of those. Soft labels need a Dataset of your own."
            )
    if not wanted and all(len(found.names(label, places[label])) == 1 for label in rows):
        label = next(filter(_PLAINLY_SEVERAL.search, places))
        raise InputError(
            f"{places[label]}: {label[:60]!r} is written like several labels, and every row has just one. Set "
            "data.multi_label=false if a row always has one class, and true if it may have more."
        )
    return found


def _is_list(label: str) -> bool:
    return label.startswith("[") and label.endswith("]")


def _are_bits(parts: list[str]) -> bool:
    return all(part.lower() in _BITS for part in parts)


def _parts(label: str, separators: str) -> list[str]:
    """Splits a label. It may be a list as JSON, Python or NumPy writes it, and NumPy writes no commas."""
    if not _is_list(label):
        parts = re.split(f"[{re.escape(separators)}]", label)
    elif label[1:].lstrip().startswith(("'", '"')):
        parts = [text for _, text in re.findall(r"""(['"])(.*?)\1""", label)]
    else:
        words = label[1:-1].split()
        is_array = all(_NUMBER.fullmatch(word) or word == "..." for word in words)
        parts = words if is_array else label[1:-1].split(",")
    return list(filter(None, map(as_name, parts)))


def _require_single_labels(places: Mapping[str, str]) -> None:
    """Refuses a label that may be several.

    Commas and spaces also occur within one name, so they count only if the parts occur in other labels.
    """
    uses = Counter(part for name in places for part in set(name.split(", ")))
    for name, place in places.items():
        words = set(re.split(r"[ +/&]+", name))
        phrases = set(name.split(", "))
        if (
            re.search(r",\S", name)
            or (len(words) > 1 and all(word in places for word in words))
            or (len(phrases) > 1 and all(uses[phrase] > 1 for phrase in phrases))
        ):
            raise InputError(
                f"{place}: {name[:60]!r} looks like several labels. Set data.multi_label=true if it is, and false "
                "if it is the name of one class."
            )


def multi_hot(rows: Collection[Collection[int]], class_count: int) -> Array:
    """Turns each row's classes into a vector (rows, classes). A row whose only class is -1 is -1 throughout."""
    vectors = np.zeros((len(rows), class_count), np.int8)
    for vector, classes in zip(vectors, rows, strict=True):
        vector[[index for index in classes if index >= 0]] = 1
        if set(classes) == {-1}:
            vector[:] = -1
    return vectors


def is_labelled(labels: Array) -> Array:
    """A mask of the rows that -1 does not mark, from their classes (rows,) or their vectors (rows, classes)."""
    return labels >= 0 if labels.ndim == 1 else labels[:, 0] >= 0


def class_counts(labels: Array, class_count: int) -> Array:
    """How many rows have each class, from their classes (rows,) or their vectors (rows, classes)."""
    counts: Array = np.bincount(labels, minlength=class_count) if labels.ndim == 1 else labels.sum(0, dtype=np.int64)
    return counts


def note_multi_label(vectors: Array, note: Note) -> None:
    sizes = vectors.sum(1)
    note(
        f"Of {len(sizes):,} training rows, {(sizes > 1).sum():,} have several of the {vectors.shape[1]:,} classes and "
        f"{(sizes == 0).sum():,} have none, so each class is a yes or no of its own. data.multi_label decides this."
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
