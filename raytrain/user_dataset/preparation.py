"""Writes the index of a user's Dataset: each sample's number, and its class and weight where they are needed."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from raytrain.config.data import CustomDataSettings
from raytrain.config.section import SettingError
from raytrain.data.files.sources import Source
from raytrain.data.holding_out import hold_out_at_random
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.schema import Schema
from raytrain.data.prepared.shards import Array, Columns
from raytrain.data.prepared.staging import Staging
from raytrain.rng import CPU, generators_restored, reseed
from raytrain.user_code.tracebacks import own_faults_explained
from raytrain.user_dataset.datasets import collate_of, make_dataset, origins
from raytrain.user_dataset.schema import DatasetSchema

_LABEL_KEYS = ("label", "labels", "target", "y")


def prepare_index(
    settings: CustomDataSettings, sources: dict[str, list[Source]], staging: Staging, schema: Schema | None
) -> Dataset:
    own = origins(settings)
    splits = list(sources) if schema else [split for split, origin in own.items() if origin == split]
    with generators_restored(), own_faults_explained(settings.kind):
        datasets = {split: make_dataset(settings, split) for split in splits}
        rows: dict[str, Columns] = {split: {"index": np.arange(len(each))} for split, each in datasets.items()}
        if schema is None:
            train = datasets["train"]
            holds_out = own.get("valid") == "train"
            labels, digests = _survey(settings, train, holds_out, staging)
            rows["train"] |= _sampling_columns(settings, train, labels)
            if holds_out:
                rows |= _hold_out(settings, rows["train"], digests, staging)
            schema = _describe(settings, train, rows["train"])
    for split, columns in rows.items():
        staging.writer(split).add(columns)
    return staging.finish(schema, {split: {"examples": len(columns["index"])} for split, columns in rows.items()})


def _survey(
    settings: CustomDataSettings, dataset: Any, holds_out: bool, staging: Staging
) -> tuple[Array | None, Array]:
    """Each sample's class, and a number that equal samples share. No Dataset is run through for the latter alone."""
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
        found.append(_label(sample) if lacks_labels else None)
        digests += _digest(sample, index)
    return np.array(found) if lacks_labels else labels, np.frombuffer(digests, "u8")


def _is_in_memory(dataset: Any) -> bool:
    if type(dataset) is ConcatDataset:
        return all(map(_is_in_memory, dataset.datasets))
    return _is_in_memory(dataset.dataset) if type(dataset) is Subset else type(dataset) in (TensorDataset, list)


def _digest(sample: Any, index: int) -> bytes:
    """A sample with an object of another kind in it equals no other."""
    digest = hashlib.blake2b(digest_size=8)
    for leaf in tree_leaves(sample):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            leaf = leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
        is_plain = isinstance(leaf, np.generic | str | bytes | int | float | None)
        digest.update(leaf.tobytes() if isinstance(leaf, np.ndarray) else repr(leaf if is_plain else index).encode())
    return digest.digest()


def _sampling_columns(settings: CustomDataSettings, dataset: Any, labels: Array | None) -> Columns:
    columns: Columns = {}
    if labels is not None:
        if labels.dtype.kind not in "biu" or labels.ndim != 1 or labels.min() < 0:
            raise SettingError(
                "kind",
                "must give each sample's class as a whole number from 0, as the classifier and sampling by class "
                "need. If it has none, name your own task in task.kind.",
            )
        columns["label"] = labels.astype(np.int64)
    if settings.sampling == "weighted" and (weights := _attribute(dataset, "weights", "sample_weights")) is not None:
        columns["weight"] = weights.astype(np.float64)
    return columns


def _attribute(dataset: Any, *names: str) -> Array | None:
    """One value for each sample."""
    if isinstance(dataset, Subset) and (values := _attribute(dataset.dataset, *names)) is not None:
        return values.take(dataset.indices, 0)
    found = (getattr(dataset, name, None) for name in names)
    return next((np.asarray(each) for each in found if hasattr(each, "__len__") and len(each) == len(dataset)), None)  # type: ignore[arg-type]


def _label(sample: Any) -> Any:
    if isinstance(sample, Mapping):
        label = next((sample[key] for key in _LABEL_KEYS if key in sample), None)
    else:
        label = sample[1] if isinstance(sample, tuple | list) and len(sample) > 1 else None
    return np.asarray(label).item() if np.asarray(label).ndim == 0 else None


def _hold_out(settings: CustomDataSettings, train: Columns, digests: Array, staging: Staging) -> dict[str, Columns]:
    held = hold_out_at_random(digests, settings.held_out(len(digests)), staging.note)
    if not held.any():
        return {}
    return {"train": {name: column[~held] for name, column in train.items()}, "valid": {"index": train["index"][held]}}


def _describe(settings: CustomDataSettings, dataset: Any, train: Columns) -> DatasetSchema:
    reseed(CPU, "description")
    batch = collate_of(settings, dataset)([dataset[0]])
    items = (
        batch.items()
        if isinstance(batch, Mapping)
        else enumerate(batch if isinstance(batch, tuple | list) else [batch])
    )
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
