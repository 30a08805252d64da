"""Writes the index of a user's Dataset: each sample's number, and its class and weight where they are needed."""

import hashlib
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from raytrain.config.data import CustomDataSettings
from raytrain.config.section import SettingError
from raytrain.data.arrays import Array, Columns, select_rows
from raytrain.data.files.sources import Files
from raytrain.data.holding_out import hold_out_at_random
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.schema import Schema
from raytrain.data.prepared.staging import Staging
from raytrain.rng import CPU, generators_restored, reseed
from raytrain.user_code.importer import user_code_errors
from raytrain.user_dataset.datasets import collate_of, make_dataset, origins
from raytrain.user_dataset.schema import DatasetSchema

_LABEL_KEYS = ("label", "labels", "target", "y")


def prepare_index(settings: CustomDataSettings, sources: Files, staging: Staging, schema: Schema | None) -> Dataset:
    """With a `schema`, only the splits of `sources` are indexed, and no sample is read."""
    origin_of = origins(settings)
    splits = list(sources) if schema else [split for split, origin in origin_of.items() if origin == split]
    with generators_restored(), user_code_errors(settings.kind):
        datasets = {split: make_dataset(settings, split) for split in splits}
        rows: dict[str, Columns] = {split: {"index": np.arange(len(dataset))} for split, dataset in datasets.items()}
        if schema is None:
            train = datasets["train"]
            holds_out = origin_of.get("valid") == "train"
            labels, digests = _survey(settings, train, holds_out, staging)
            rows["train"] |= _sampling_columns(settings, train, labels)
            if holds_out:
                held = hold_out_at_random(digests, settings, staging.note)
                rows["valid"] = {"index": rows["train"]["index"][held]}
                rows["train"] = select_rows(rows["train"], ~held)
            schema = _describe(settings, train, rows["train"])
    for split, columns in rows.items():
        staging.add(split, columns)
    return staging.finish(schema)


def _survey(
    settings: CustomDataSettings, dataset: Any, holds_out: bool, staging: Staging
) -> tuple[Array | None, Array]:
    """Returns each sample's class if that is needed, and a number that equal samples share.

    Only a Dataset in memory is read through for those numbers alone. Otherwise its samples count as distinct.
    """
    labels = _attribute(dataset, "targets", "labels") if settings.labelled else None
    lacks_labels = settings.labelled and labels is None
    if not lacks_labels and not (holds_out and _is_in_memory(dataset)):
        return labels, np.arange(len(dataset))
    if lacks_labels:
        staging.note("Reading every sample for its class. A `targets` attribute on the Dataset would spare this.")
    found = []
    digests = bytearray()
    for index in range(len(dataset)):
        sample = dataset[index]
        if lacks_labels:
            found.append(_label(sample))
        digests += _digest(sample, index)
    if lacks_labels:
        labels = np.array(found)
    return labels, np.frombuffer(digests, "u8")


def _is_in_memory(dataset: Any) -> bool:
    if type(dataset) is ConcatDataset:
        return all(map(_is_in_memory, dataset.datasets))
    if type(dataset) is Subset:
        return _is_in_memory(dataset.dataset)
    return type(dataset) in (TensorDataset, list)


def _digest(sample: Any, index: int) -> bytes:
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


def _sampling_columns(settings: CustomDataSettings, dataset: Any, labels: Array | None) -> Columns:
    """The `label` and `weight` columns of the index, where they are needed."""
    columns: Columns = {}
    if labels is not None:
        if labels.dtype.kind not in "biu" or labels.ndim != 1 or labels.min() < 0:
            raise SettingError(
                "kind",
                "must give each sample's class as a whole number from 0, as the classifier and sampling by class "
                "need. If it has none, name your own task in task.kind.",
            )
        columns["label"] = labels.astype(np.int64)
    weights = _attribute(dataset, "weights", "sample_weights") if settings.sampling == "weighted" else None
    if weights is not None:
        columns["weight"] = weights.astype(np.float64)
    return columns


def _attribute(dataset: Any, *names: str) -> Array | None:
    """The first of these attributes that has one value for each sample."""
    if isinstance(dataset, Subset):
        inner = _attribute(dataset.dataset, *names)
        if inner is not None:
            return inner.take(dataset.indices, 0)
    for name in names:
        values = getattr(dataset, name, None)
        if isinstance(values, Sized) and len(values) == len(dataset):
            return np.asarray(values)
    return None


def _label(sample: Any) -> Any:
    """A sample's class: its second item, or its value under a usual key. None if that is not one value."""
    if isinstance(sample, Mapping):
        label = next((sample[key] for key in _LABEL_KEYS if key in sample), None)
    else:
        label = sample[1] if isinstance(sample, tuple | list) and len(sample) > 1 else None
    return np.asarray(label).item() if np.asarray(label).ndim == 0 else None


def _describe(settings: CustomDataSettings, dataset: Any, train: Columns) -> DatasetSchema:
    """Finds the schema from one collated sample and the index of the training split."""
    reseed(CPU, "description")
    batch = collate_of(settings, dataset)([dataset[0]])
    if not isinstance(batch, Mapping | tuple | list):
        batch = [batch]
    items = batch.items() if isinstance(batch, Mapping) else enumerate(batch)
    fields = [
        {"key": key, "dtype": str(item.dtype).removeprefix("torch."), "shape": list(item.shape[1:])}
        for key, item in items
        if isinstance(item, torch.Tensor) and isinstance(key, str | int)
    ]
    if "label" not in train:
        return DatasetSchema(fields, None, None, "weight" in train)
    named = getattr(dataset.dataset if isinstance(dataset, Subset) else dataset, "classes", None)
    names = list(map(str, named)) if isinstance(named, list | tuple) else []
    counts = np.bincount(train["label"], minlength=len(names)).tolist()
    return DatasetSchema(fields, [*names, *map(str, range(len(names), len(counts)))], counts, "weight" in train)
