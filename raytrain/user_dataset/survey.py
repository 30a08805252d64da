"""Reads a Dataset's samples for their labels and for duplicates, and finds which of a sample's items is its label."""

from collections import defaultdict
from collections.abc import Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate

from raytrain.config.data import CustomDataSettings
from raytrain.config.section import SettingError, suggestion
from raytrain.data.arrays import Array
from raytrain.data.notes import Note
from raytrain.rng import generators_restored
from raytrain.user_dataset.datasets import collate_of
from raytrain.user_dataset.labels import not_classes
from raytrain.user_dataset.samples import LABEL_KEYS, Key, digest_of, items_of, plain, usual_label_key

_PROBES = 8


class Survey:
    """Finds each sample's label if that is needed, and a number that equal samples share.

    A built-in task trains on the labels that the collate function gives, so for it those are the ones that count.
    """

    def __init__(self, settings: CustomDataSettings, dataset: Any, note: Note) -> None:
        self._settings = settings
        self._dataset = dataset
        self._note = note
        collate = collate_of(settings, dataset)
        self._collate = collate if settings.for_built_in_task and collate is not default_collate else None
        self.label_key: Key | None = None
        self.labels: list[Any] | None = None
        self.digests: Array = np.arange(len(dataset))

    def run(self, holds_out: bool, label_key: Key | None = None) -> None:
        """Only a Dataset in memory is read through for its digests alone. Otherwise its samples count as distinct."""
        keys: list[Key] = []
        if self._settings.labelled:
            with generators_restored():
                keys = self._from_attribute(self._settings.label_column if label_key is None else label_key)
        if keys:
            self._note("Reading every sample for its class. A `targets` attribute on the Dataset would spare this.")
        elif not (holds_out and _is_in_memory(self._dataset)):
            return
        columns: dict[Key, list[Any]] = defaultdict(list)
        digests = bytearray()
        for index in range(len(self._dataset)):
            sample = self._dataset[index]
            digests += digest_of(sample, index)
            items = self._items(sample) if keys else {}
            for key in keys:
                columns[key].append(_as_label(items.get(key)))
        self.digests = np.frombuffer(digests, "u8")
        if keys:
            self.label_key = keys[0] if len(keys) == 1 else self._choose(columns)
            self.labels = columns[self.label_key]

    def _from_attribute(self, given: Key | None) -> list[Key]:
        """Takes the labels from the Dataset's attribute. If it has none that serves, lists where they may be."""
        listed = attribute(self._dataset, "targets", "labels")
        if listed is not None and not self._settings.for_built_in_task:
            self.labels = list(map(_as_label, listed))
            return []
        first = self._items(self._dataset[0])
        keys = self._candidates(first, given, has_attribute=listed is not None)
        if all(_as_label(first[key]) is None for key in keys):
            raise not_classes("are not one class, or one list of them, for each sample")
        if listed is None:
            return keys
        indices = np.unique(np.linspace(0, len(listed) - 1, _PROBES).astype(int))
        probes = [self._items(self._dataset[index]) for index in indices.tolist()]
        agreeing = [key for key in keys if plain([probe.get(key) for probe in probes]) == plain(listed[indices])]
        usual = usual_label_key(list(first))
        # Images take long to decode, so there the attribute is believed even after a `target_transform`.
        if not agreeing and _is_image(first) and usual in keys and _is_whole(_as_label(first[usual])):
            agreeing = [usual] if listed.dtype.kind in "biu" and listed.ndim == 1 else []
        if len(agreeing) != 1 and usual not in agreeing:
            return keys
        self.label_key = usual if usual in agreeing else agreeing[0]
        self.labels = list(map(_as_label, listed))
        return []

    def _candidates(self, first: dict[Key, Any], given: Key | None, has_attribute: bool) -> list[Key]:
        keys = list(first)
        if given is not None:
            key = given + len(keys) if isinstance(given, int) and given < 0 else given
            if key not in first:
                advice = suggestion(str(key), map(str, keys))
                raise SettingError("label_column", f"is {given}, which a sample does not have. {advice}")
            return [key]
        usual = usual_label_key(keys)
        is_tuple = all(isinstance(key, int) for key in keys)
        if usual is None or not (is_tuple or usual in LABEL_KEYS or (has_attribute and _is_image(first))):
            raise SettingError(
                "label_column",
                f"must say which of a sample's items is its label: {', '.join(map(str, keys))}. If it has none, "
                "name your own task in task.kind.",
            )
        if not is_tuple or len(keys) == 2 or not self._settings.for_built_in_task:
            return [usual]
        return [key for key in keys if key == keys[-1] or _is_whole(_as_label(first[key]))]

    def _choose(self, columns: dict[Key, list[Any]]) -> Key:
        """Tells the label from other numbers, such as a length or an index: classes repeat, and include 0."""
        last = max(columns, key=int)
        with generators_restored():
            is_image = _is_image(self._items(self._dataset[0]))
        likely = []
        for key, values in columns.items():
            is_number = isinstance(values[0], float) or _is_whole(values[0])
            distinct = {value.tobytes() if isinstance(value, np.ndarray) else repr(value) for value in values}
            repeats = 1 < len(distinct) < len(values)
            if repeats and (not is_number or (all(map(_is_whole, values)) and min(values) == 0)):
                likely.append(key)
        if is_image and 1 in (likely or columns):
            return 1
        if len(likely) > 1:
            choices = " or ".join(map(str, likely))
            raise SettingError("label_column", f"must give the label's position, counted from 0. It may be {choices}.")
        chosen = likely[0] if likely else last
        self._note(f"The label is taken from position {chosen} of a sample, counted from 0. data.label_column says so.")
        return chosen

    def _items(self, sample: Any) -> dict[Key, Any]:
        """A sample's items, as its row in a batch has them."""
        if self._collate is None:
            return items_of(sample)
        return {key: _only_row(item) for key, item in items_of(self._collate([sample])).items()}


def _only_row(item: Any) -> Any:
    """The row of a batch of one. What is not such a batch gives None."""
    if isinstance(item, torch.Tensor | np.ndarray):
        if item.shape[:1] != (1,):
            return item if not item.ndim else None  # The collate function may have squeezed its rows away.
        return item[0]
    return item[0] if isinstance(item, list | tuple) and len(item) == 1 else None


def _as_label(item: Any) -> Any:
    """Gives plain values, but a vector as an array, which takes less memory. More dimensions give None."""
    if not isinstance(item, torch.Tensor | np.ndarray) or not item.ndim:
        return plain(item)
    if item.ndim > 1:
        return None
    return item.detach().float().cpu().numpy() if isinstance(item, torch.Tensor) else item


def _is_whole(value: Any) -> bool:
    if isinstance(value, np.ndarray) and len(value) == 1:
        value = value.item()
    return isinstance(value, int) or (isinstance(value, float) and value.is_integer())


def _is_image(items: dict[Key, Any]) -> bool:
    return getattr(next(iter(items.values())), "ndim", None) == 3


def attribute(dataset: Any, *names: str) -> Array | None:
    """The first of these attributes that has one value for each sample."""
    if isinstance(dataset, Subset):
        inner = attribute(dataset.dataset, *names)
        if inner is not None:
            return inner.take(dataset.indices, 0)
    for name in names:
        values: Any = getattr(dataset, name, None)
        if isinstance(values, Sized) and len(values) == len(dataset) and not isinstance(values, dict | set | str):
            try:
                return np.asarray(values)
            except ValueError:  # Lists of different lengths.
                return np.fromiter(values, object)  # type: ignore[call-overload, no-any-return]
    return None


def _is_in_memory(dataset: Any) -> bool:
    if type(dataset) is ConcatDataset:
        return all(map(_is_in_memory, dataset.datasets))
    if type(dataset) is Subset:
        return _is_in_memory(dataset.dataset)
    return type(dataset) in (TensorDataset, list)
