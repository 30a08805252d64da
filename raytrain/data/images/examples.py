"""What every reader of images yields, and the choices that they share."""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

from raytrain.config.data import ImageSettings
from raytrain.data.files.sources import Source, own_names
from raytrain.data.images.pixels import Picture
from raytrain.data.labels import as_name
from raytrain.errors import InputError

Label = int | str

IMAGE_COLUMNS = ("image", "img", "path", "filepath", "imagepath", "imgpath", "file", "filename", "x", "data")
LABEL_COLUMNS = ("label", "finelabel", "class", "classname", "category", "target", "y")


@dataclass(frozen=True)
class Example:
    name: str
    """For messages. Within a file of many images, it tells them apart."""
    picture: Picture | Source
    label: Label
    classes: Sequence[str] | None = None
    """The names that its file gives to the labels 0, 1, 2..."""
    white: float = 255
    """The value of white, if the picture is an array."""

    @property
    def origin(self) -> Hashable:
        """The same for one stored image, by whatever path it is reached."""
        return self.picture.identity if isinstance(self.picture, Source) else self.name


@dataclass(frozen=True)
class Reading:
    settings: ImageSettings
    split: str
    scratch: Path
    note: Callable[[str], None]

    def own_names(self, names: Sequence[str], where: str) -> list[str]:
        return own_names(names, self.split, where, self.note)


def known_columns(columns: Sequence[str], usual: Sequence[str]) -> list[str]:
    """The columns with a usual name, whatever its letter case, spacing, plural or split."""

    def plain(column: str) -> str:
        return re.sub("train|test|valid|val|[^a-z]", "", column.lower())

    return [column for name in usual for column in columns if plain(column) in (name, f"{name}s", f"{name}es")]


def choose_column(columns: Sequence[str], candidates: Sequence[str], key: str, given: str | None, where: str) -> str:
    """The column that `data.<key>` names, or else the only candidate."""
    if given:
        candidates = [given] if given in columns else [each for each in columns if each.lower() == given.lower()]
    if len(candidates) != 1:
        problem = (
            f"has no column {given!r}" if given else f"does not show which column holds the {key.partition('_')[0]}"
        )
        raise InputError(f"{where} {problem}. Set data.{key} to one of: {', '.join(columns)}.")
    return candidates[0]


def as_label(value: object, where: str) -> Label:
    """A whole number, also as a spreadsheet writes it, or else a name."""
    if isinstance(value, list | dict) or (name := as_name(value)) in ("", "nan"):
        raise InputError(f"{where} does not have one label. Give it one, or remove it.")
    return int(name) if re.fullmatch(r"0|-?[1-9]\d{0,17}", name) else name
