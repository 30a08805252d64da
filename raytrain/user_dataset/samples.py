"""Takes a user's samples and batches apart into inputs and a label, and describes what they hold."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import default_collate

Collate = Callable[[list[Any]], Any]
Key = str | int
"""An item's name in a mapping, or its position in a tuple."""
Field = dict[str, Any]
"""A batch's `key`, the `path` from there if it is nested, the `dtype`, and the `shape` of one row."""

TEXT = "str"
OTHER = "object"
"""The dtype of a field that is neither texts nor a tensor with a row for each sample."""

LABEL_KEYS = ("label", "labels", "target", "y", "targets", "class")


def items_of(batch: Any) -> dict[Key, Any]:
    """The items of a sample or a batch. An object such as a graph is one input, with its label as an attribute."""
    if isinstance(batch, Mapping):
        return dict(batch)
    if isinstance(batch, tuple | list):
        return dict(enumerate(batch))
    labels: dict[Key, Any] = {key: getattr(batch, key) for key in LABEL_KEYS if getattr(batch, key, None) is not None}
    return {0: batch, **labels}


def usual_label_key(keys: list[Key]) -> Key | None:
    """The key with a usual name for labels, or else the second."""
    return next((key for key in LABEL_KEYS if key in keys), keys[1] if len(keys) > 1 else None)


def inputs_and_labels(collate: Collate, samples: list[Any], key: Any) -> tuple[dict[Key, Any], Any]:
    """Collates samples, and takes the labels out from under `key`."""

    def taken_apart(whole: Any) -> tuple[dict[Key, Any], Any]:
        items = items_of(whole)
        label = items.pop(key)
        return items, label

    if collate is not default_collate:
        return taken_apart(collate(samples))
    # torch's collate would transpose labels that are lists, and refuse those of different lengths.
    inputs, labels = zip(*map(taken_apart, samples), strict=True)
    return default_collate(list(inputs)), list(labels)


def plain(value: Any) -> Any:
    """Turns the tensors, arrays, tuples and sets in a label into numbers, texts and lists."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, set | frozenset):
        value = sorted(value)
    if isinstance(value, list | tuple):
        return [item if isinstance(item, int | float | str) else plain(item) for item in value]
    return value


def tensor_fields(batch: Any) -> list[Field]:
    """Describes the tensors among a batch's own items."""
    items = items_of(batch if isinstance(batch, Mapping | tuple | list) else [batch])
    return [
        {"key": key, **_tensor(item)}
        for key, item in items.items()
        if isinstance(item, torch.Tensor) and isinstance(key, str | int)
    ]


def all_fields(items: Mapping[Key, Any]) -> list[Field]:
    """Describes everything in a batch of one sample, however it is nested."""
    return [
        {"key": key, **({"path": path} if path else {}), **leaf}
        for key, item in items.items()
        for path, leaf in _leaves(item, [])
    ]


def _leaves(item: Any, path: list[Key]) -> Iterator[tuple[list[Key], Field]]:
    is_sequence = type(item) in (list, tuple)
    if isinstance(item, torch.Tensor) and item.layout == torch.strided and item.shape[:1] == (1,):
        yield path, _tensor(item)
    elif is_sequence and len(item) == 1 and isinstance(item[0], str):
        yield path, {"dtype": TEXT, "shape": []}
    elif (is_sequence and len(item) > 1) or (isinstance(item, Mapping) and all(isinstance(key, str) for key in item)):
        for key, value in items_of(item).items():
            yield from _leaves(value, [*path, key])
    else:
        yield path, {"dtype": OTHER, "shape": []}


def _tensor(tensor: torch.Tensor) -> Field:
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape[1:])}


def path_of(field: Field) -> list[Key]:
    return [field["key"], *field.get("path", [])]


def nested(fields: list[Field], values: list[Any]) -> dict[Key, Any]:
    """Puts a value in the place of each field, in the dicts and lists that `all_fields` found."""
    items: dict[Key, Any] = {}
    for field, value in zip(fields, values, strict=True):
        path = path_of(field)
        place = items
        for key in path[:-1]:
            place = place.setdefault(key, {})
        place[path[-1]] = value
    return {key: _with_lists(item) for key, item in items.items()}


def _with_lists(item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    values = {key: _with_lists(value) for key, value in item.items()}
    return list(values.values()) if 0 in values else values


def digest_of(sample: Any, index: int) -> bytes:
    """Hashes a sample's tensors, arrays and plain values. One that holds anything else equals no other sample."""
    digest = hashlib.blake2b(digest_size=8)
    for leaf in tree_leaves(sample):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            leaf = leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
        if isinstance(leaf, np.ndarray):
            digest.update(leaf.tobytes())
        else:
            is_plain = isinstance(leaf, np.generic | str | bytes | int | float | None)
            digest.update(repr(leaf if is_plain else index).encode())
    return digest.digest()
