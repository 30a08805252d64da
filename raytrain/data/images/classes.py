"""Maps the labels of all splits to one list of classes."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from raytrain.config.data import PictureSettings
from raytrain.config.section import SettingError, suggestion
from raytrain.data.arrays import Array
from raytrain.data.files.decoding import read_text
from raytrain.data.files.sources import Source, find_sources
from raytrain.data.images.examples import Example, Label, as_label, without_label
from raytrain.data.labels import NO_LABEL, MultiLabel, as_name, find_multi_label, minus_one_is_a_class, multi_hot
from raytrain.errors import InputError


def class_files(settings: PictureSettings, _: Sequence[Source] = ()) -> list[Source]:
    """The one file that `data.classes` names, or none if it is itself the list."""
    if settings.classes and len(settings.classes) == 1:
        return find_sources({"classes": settings.classes})["classes"][:1]
    return []


def given_names(settings: PictureSettings, scratch: Path) -> list[str] | None:
    """The names of the classes, if `data.classes` gives them."""
    names = settings.classes
    if files := class_files(settings):
        lines = "".join(read_text(files[0].fetch(scratch), str(files[0]), settings.encoding)).splitlines()
        names = [line.strip() for line in lines if line.strip()]
    if names is not None and (len(set(names)) < len(names) or not names):
        raise SettingError("classes", "must name each class once. Remove the repeats, or add the names.")
    return names


class KnownClasses(Protocol):
    """This is a trained model's schema, of whatever kind."""

    @property
    def classes(self) -> list[str] | None: ...

    @property
    def multi_label(self) -> MultiLabel | None: ...


class ClassMap:
    """Learns the classes from the training split, unless they are `known` to a trained model."""

    def __init__(self, given: Sequence[str] | None, known: KnownClasses | None, multi_label: bool | None) -> None:
        self._given = given
        self._wants_multi_label = multi_label
        self._numbered: Sequence[str] | None = given
        """Names for the labels 0, 1, 2..., from the config or from the first file that has some."""
        self.names = list(known.classes or ()) if known else []
        self.multi_label = known.multi_label if known else None

    def label(self, example: Example) -> Label:
        """The example's label, as a name if its file gives one, since two files may number the classes differently."""
        if self._given or not example.classes:
            return example.label
        self._numbered = self._numbered or example.classes
        if isinstance(example.label, str) or example.label == -1:
            return example.label
        return _numbered(example.classes, example.label, example.name)

    def fit(self, places: Mapping[Label, str]) -> None:
        """Sets the classes from the training labels. `places` says where each first occurs."""
        listed = set(map(as_name, self._numbered or ()))
        texts = {str(label): place for label, place in places.items() if as_name(label) not in listed}
        self.multi_label = find_multi_label(texts, self._wants_multi_label)
        if self.multi_label:
            self.names = list(dict.fromkeys(self._numbered or self.multi_label.classes(texts)))
            return
        seen = sorted(places, key=lambda label: (isinstance(label, str), label))
        if -1 in seen and not self._numbered and not minus_one_is_a_class(list(map(str, seen)), "data.train"):
            seen.remove(-1)
        self.names = list(dict.fromkeys(self._numbered or map(str, seen)))

    def coded(self, places: Mapping[Label, str]) -> Array:
        """The class of each label (labels,), or with several its vector (labels, classes). -1 marks no label."""
        if not self.multi_label:
            return np.array([self._index(label, where) for label, where in places.items()], "<i4")
        rows = []
        for label, where in places.items():
            names = [str(label)] if label in self._indices else self.multi_label.names(str(label), where)
            rows.append([self._index(as_label(name, where), where) for name in names])
        return multi_hot(rows, len(self.names))

    @functools.cached_property
    def _indices(self) -> dict[str, int]:
        return {as_name(name): index for index, name in enumerate(self.names)}

    def _index(self, label: Label, where: str) -> int:
        """The index of a label's class, or -1 for an image without a label."""
        name = as_name(label)
        if not name:
            raise without_label(where)
        if name == NO_LABEL:
            return self._indices.get(name, -1)
        if isinstance(label, int) and self._numbered and (self._given or name not in self._indices):
            name = as_name(_numbered(self._numbered, label, where))
        if name not in self._indices:
            advice = suggestion(name, self.names)
            if isinstance(label, int) and not self.names[-1].isdigit():
                advice = "Set data.classes to the names of the labels 0, 1, 2..."
            raise InputError(f"{where} has the class {name!r}, which training lacks. {advice}")
        return self._indices[name]


def _numbered(names: Sequence[str], label: int, where: str) -> str:
    if not 0 <= label < len(names):
        raise InputError(f"{where} has the label {label}, and the classes run from 0 to {len(names) - 1}. Correct it.")
    return names[label]
