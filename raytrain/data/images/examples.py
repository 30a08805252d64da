"""What every reader of images is given and yields, and how they all choose columns."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

from raytrain.config.data import ImageSettings
from raytrain.data.files.sources import Source, names_for_split
from raytrain.data.images.pixels import Picture
from raytrain.data.labels import as_name
from raytrain.data.notes import Note
from raytrain.errors import InputError

Label = int | str

IMAGE_COLUMNS = ("image", "img", "path", "filepath", "imagepath", "imgpath", "file", "filename", "x", "data")
LABEL_COLUMNS = ("label", "finelabel", "class", "classname", "category", "target", "y")


@dataclass(frozen=True)
class Example:
    """An example is one labelled image, before it is decoded."""

    name: str
    """What messages call it. Within a file of many images, it tells them apart."""
    picture: Picture | Source
    label: Label
    classes: Sequence[str] | None = None
    """The names that its file gives to the labels 0, 1, 2..."""
    white: float = 255
    """The value of white, if the picture is an array."""
    listed_at: str | None = None
    """The file and line of its label, if that is not stored with the image."""

    @property
    def identity(self) -> Hashable:
        """A value that is the same for one stored image, by whatever path it is reached."""
        return self.picture.identity if isinstance(self.picture, Source) else self.name


@dataclass(frozen=True)
class ReadContext:
    """This is what a reader needs beside its file: the settings, and the split that it reads for."""

    settings: ImageSettings
    split: str
    scratch: Path
    note: Note

    def names_for_split(self, names: Sequence[str], where: str) -> list[str]:
        return names_for_split(names, self.split, where, self.note)


def known_columns(columns: Sequence[str], usual: Sequence[str]) -> list[str]:
    """The columns with a usual name, whatever its letter case, spacing, plural or split."""

    def plain(column: str) -> str:
        return re.sub("train|test|valid|val|[^a-z]", "", column.lower())

    return [column for name in usual for column in columns if plain(column) in (name, f"{name}s", f"{name}es")]


def choose_column(columns: Sequence[str], candidates: Sequence[str], role: str, given: str | None, where: str) -> str:
    """The column for the "image" or the "label": the one that the settings have `given`, or else the only candidate."""
    if given:
        candidates = [given] if given in columns else [name for name in columns if name.lower() == given.lower()]
    if len(candidates) != 1:
        problem = f"has no column {given!r}" if given else f"does not show which column holds the {role}"
        raise InputError(f"{where} {problem}. Set data.{role}_column to one of: {', '.join(columns)}.")
    return candidates[0]


def label_candidates(columns: Sequence[str], image_column: str) -> list[str]:
    """The columns with a usual name for labels, or else all but the images'."""
    others = [name for name in columns if name and name != image_column]
    return known_columns(others, LABEL_COLUMNS) or others


def without_label(where: str) -> InputError:
    return InputError(f"{where} does not have one label. Give it one, or remove it.")


def as_label(value: object, where: str) -> Label:
    """A whole number, even as a spreadsheet writes it, or else text: a name, several of them, or none."""
    if isinstance(value, dict):
        raise without_label(where)
    name = as_name(value[0] if isinstance(value, list) and len(value) == 1 else value)
    if name == "nan":
        return ""
    return int(name) if re.fullmatch(r"0|-?[1-9]\d{0,17}", name) else name
