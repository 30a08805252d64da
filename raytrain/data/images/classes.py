"""One map from labels to classes, for all splits."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path

from raytrain.config.data import ImageSettings
from raytrain.config.section import SettingError, suggestion
from raytrain.data.images.examples import Example, Label
from raytrain.data.sources import Source, find_sources
from raytrain.data.text import read_text
from raytrain.errors import InputError


def names_source(settings: ImageSettings) -> Source | None:
    """The file that `data.classes` names, if it is not itself the list."""
    if settings.classes and len(settings.classes) == 1:
        return find_sources({"classes": settings.classes})["classes"][0]
    return None


def given_names(settings: ImageSettings, scratch: Path) -> list[str] | None:
    names = settings.classes
    if source := names_source(settings):
        lines = "".join(read_text(source.fetch(scratch), str(source), settings.encoding)).splitlines()
        names = [line.strip() for line in lines if line.strip()]
    if names is not None and (len(set(names)) < len(names) or not names):
        raise SettingError("classes", "must name each class once. Remove the repeats, or add the names.")
    return names


class ClassMap:
    """Learns the classes from the training split, unless they are `fixed` by a trained model."""

    def __init__(self, given: Sequence[str] | None, fixed: Sequence[str] | None) -> None:
        self._given = given
        self._numbered: Sequence[str] | None = given
        """Names for the labels 0, 1, 2..., from the config or from the first file that has some."""
        self.names = list(fixed or ())
        self._indices = {name: index for index, name in enumerate(self.names)}

    def label(self, example: Example) -> Label:
        """A name where the example's own file gives one: two files may number the same classes differently."""
        if isinstance(example.label, str):
            # macOS stores an accented folder name in another form than it is typed.
            return unicodedata.normalize("NFC", example.label)
        if self._given or not example.classes:
            return example.label
        self._numbered = self._numbered or example.classes
        return _numbered(example.classes, example.label, example.name)

    def fit(self, labels: Sequence[Label]) -> None:
        seen = sorted(set(labels), key=lambda label: (isinstance(label, str), label))
        self.names = list(dict.fromkeys(self._numbered or map(str, seen)))
        self._indices = {name: index for index, name in enumerate(self.names)}

    def index(self, label: Label, where: str) -> int:
        name = str(label)
        if isinstance(label, int) and self._numbered and (self._given or name not in self._indices):
            name = _numbered(self._numbered, label, where)
        if name not in self._indices:
            advice = suggestion(name, self.names)
            if isinstance(label, int) and not self.names[0].isdigit():
                advice = "Set data.classes to the names of the labels 0, 1, 2..."
            raise InputError(f"{where} has the class {name!r}, which training lacks. {advice}")
        return self._indices[name]


def _numbered(names: Sequence[str], label: int, where: str) -> str:
    if not 0 <= label < len(names):
        raise InputError(f"{where} has the label {label}, and the classes run from 0 to {len(names) - 1}. Correct it.")
    return names[label]
