"""Decides what a Dataset's labels mean, and turns a batch's labels into the tensor that the classifier trains on."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raytrain.config.section import SettingError, suggestion
from raytrain.data.arrays import Array
from raytrain.data.labels import MultiLabel, as_name, find_multi_label, multi_hot, sorted_names
from raytrain.data.notes import Note
from raytrain.errors import InputError
from raytrain.user_dataset.samples import plain

# Probabilities that were rounded, or stored in half precision, miss a sum of 1 by up to this.
_SUM_TOLERANCE = 0.02
# With fewer samples than this, each may well have a class of its own.
_FEW_SAMPLES = 20


@dataclass(frozen=True)
class LabelCoding:
    """This turns labels, as a Dataset writes them, into the numbers of classes."""

    classes: list[str]
    multi_label: MultiLabel | None = None

    def tensor(self, labels: Any) -> Tensor:
        """Codes a batch's labels as classes (rows,), or as a share of each class (rows, classes)."""
        if isinstance(labels, Tensor) and labels.ndim < 2 and not self.multi_label:
            return labels.long().reshape(-1)
        if isinstance(labels, Tensor) and self.multi_label and self.multi_label.width:
            return labels.float().reshape(-1, self.multi_label.width)
        coded = torch.from_numpy(self.array(_unwrapped(plain(labels))))
        return coded.float() if coded.ndim == 2 else coded.long()

    def array(self, labels: list[Any]) -> Array:
        if not self.multi_label and not isinstance(labels[0], list):
            return np.array([self._index(label) if isinstance(label, str) else label for label in labels], np.int64)
        if not self.multi_label or (self.multi_label.width and not isinstance(labels[0], str)):
            return np.array(labels, np.float32).reshape(len(labels), -1)
        rows = [[self._index(part) for part in _parts(label, self.multi_label)] for label in labels]
        return multi_hot(rows, len(self.classes))

    @functools.cached_property
    def _indices(self) -> dict[str, int]:
        return {as_name(name): index for index, name in enumerate(self.classes)}

    def _index(self, label: Any) -> int:
        if not isinstance(label, str) and label < len(self.classes):
            return int(label)
        name = as_name(label)
        if name not in self._indices:
            advice = suggestion(name, self.classes)
            raise InputError(f"A sample has the class {name!r}, which training lacks. {advice}")
        return self._indices[name]


def find_coding(labels: list[Any], named: list[str], wanted: bool | None, note: Note) -> tuple[LabelCoding, Array]:
    """Returns the coding of all training labels, and each row's class (rows,) or classes (rows, classes).

    `named` are the Dataset's own names for its classes, and `wanted` is `data.multi_label`.
    """
    if (vectors := _as_vectors(labels)) is not None:
        return _with_rows(_of_vectors(vectors, named, wanted, note), vectors)
    labels = _unwrapped(plain(labels))
    are_lists = any(isinstance(label, list) for label in labels)
    parts = [part for label in labels for part in (label if isinstance(label, list) else [label])]
    if parts and all(isinstance(part, str) for part in parts):
        coding = _of_names(labels, named, wanted, are_lists)
    elif not parts or not all(isinstance(part, int | float) for part in parts):
        raise not_classes("are neither numbers nor names, nor a list of one of those for each sample")
    else:
        coding = _of_numbers(labels, np.array(parts, np.float64), named, wanted, are_lists)
    return _with_rows(coding, coding.array(labels))


def _with_rows(coding: LabelCoding, coded: Array) -> tuple[LabelCoding, Array]:
    """Rounds soft labels to the classes that are counted and sampled by."""
    if coding.multi_label:
        return coding, (coded >= 0.5).astype(np.int8)
    return coding, coded.argmax(1) if coded.ndim == 2 else coded


def _unwrapped(labels: list[Any]) -> list[Any]:
    """Takes each label out of its list, if every one is a list of one."""
    are_wrapped = all(isinstance(label, list) and len(label) == 1 for label in labels)
    return [label[0] for label in labels] if are_wrapped else labels


def _parts(label: Any, multi_label: MultiLabel) -> list[Any]:
    """The classes in a label that is not a vector of numbers. Negative numbers are padding."""
    if isinstance(label, str):
        return multi_label.names(as_name(label), "A sample")
    return [part for part in (label if isinstance(label, list) else [label]) if isinstance(part, str) or part >= 0]


def _as_vectors(labels: list[Any]) -> Array | None:
    """The labels as (rows, classes), if each is a share from 0 to 1 for each class. Lists of classes go higher."""
    try:
        vectors = np.array(labels)
    except ValueError:  # Lists of different lengths.
        return None
    if vectors.ndim != 2 or vectors.shape[1] < 2 or vectors.dtype.kind not in "biuf":
        return None
    return vectors.astype(np.float32) if ((vectors >= 0) & (vectors <= 1 + _SUM_TOLERANCE)).all() else None


def _of_vectors(vectors: Array, named: list[str], wanted: bool | None, note: Note) -> LabelCoding:
    width = vectors.shape[1]
    classes = named if len(named) == width else list(map(str, range(width)))
    are_bits = np.isin(vectors, (0, 1)).all()
    sum_to_one = (abs(vectors.sum(1) - 1) <= _SUM_TOLERANCE).all()
    if wanted or (wanted is None and are_bits and not sum_to_one):
        return LabelCoding(classes, MultiLabel(width=width))
    if not sum_to_one:
        raise SettingError(
            "multi_label",
            "must be true for these labels, if each number says how likely one class is by itself. If a sample has "
            "one class, make them add up to 1. If they are not classes, name your own task in task.kind.",
        )
    note(
        f"Each label is {'one-hot' if are_bits else 'a distribution'} over {width:,} classes, so a sample has one "
        "class. With data.multi_label=true, each class would be a yes or no of its own."
    )
    return LabelCoding(classes)


def _of_numbers(labels: list[Any], parts: Array, named: list[str], wanted: bool | None, are_lists: bool) -> LabelCoding:
    if not np.isfinite(parts).all() or (parts % 1).any() or (parts.min() < 0 and not are_lists):
        raise not_classes("are not all whole numbers from 0")
    multi_label = _for_lists(labels, wanted) if are_lists or wanted else None
    return LabelCoding([*named, *map(str, range(len(named), int(parts.max()) + 1))], multi_label)


def _of_names(labels: list[Any], named: list[str], wanted: bool | None, are_lists: bool) -> LabelCoding:
    multi_label: MultiLabel | None
    if are_lists:
        multi_label = _for_lists(labels, wanted)
    else:
        places = dict.fromkeys(map(as_name, labels), "A sample's label")
        if len(places) == len(labels) > _FEW_SAMPLES and wanted is None:
            raise not_classes("are texts that all differ")
        multi_label = find_multi_label({name: place for name, place in places.items() if name not in named}, wanted)
    rows = [_parts(label, multi_label) if multi_label else [label] for label in labels]
    names = {as_name(part) for row in rows for part in row}
    if "" in names:
        raise not_classes("include an empty name")
    if multi_label and multi_label.width:
        return LabelCoding(multi_label.classes({}), multi_label)
    return LabelCoding(named if names <= set(map(as_name, named)) else sorted_names(names), multi_label)


def _for_lists(labels: list[Any], wanted: bool | None) -> MultiLabel:
    if wanted is False:
        raise SettingError("multi_label", "is false, and the samples have lists of classes. Remove it.")
    multi_label = MultiLabel()
    rows = (_parts(label, multi_label) for label in labels)
    if not wanted and any(len(set(row)) < len(row) for row in rows):
        # A class for each token, pixel or head would repeat, and a set of classes does not.
        raise not_classes("are lists with repeats, and so neither a sample's classes nor a 0 or a 1 for each class")
    return multi_label


def not_classes(problem: str) -> SettingError:
    return SettingError(
        "kind",
        f"gives labels that {problem}, and the classifier and sampling by class need classes. Correct them, set "
        "data.label_column if the label is another item, or name your own task in task.kind.",
    )
