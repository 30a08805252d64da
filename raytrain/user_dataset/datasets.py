"""Builds the user's Dataset for a split, and finds its collate function."""

import inspect
from collections.abc import Iterable
from typing import Any, cast

from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

from raytrain.config.data import CustomDataSettings
from raytrain.config.environment import resolve_env
from raytrain.config.importing import accepted_arguments, call, implementation, resolve_custom
from raytrain.config.section import SettingError
from raytrain.rng import CPU, reseed
from raytrain.user_dataset.samples import Collate, Key


def origins(settings: CustomDataSettings) -> dict[str, str]:
    """Maps each split to the split whose Dataset it is read from.

    An unset `valid` is held out of `train`, unless the Dataset takes a `split` argument and so has its own.
    """
    found = {split: split for split in settings.given()}
    if "valid" not in found and settings.valid_fraction:
        takes_split = "split" in inspect.signature(implementation(settings)).parameters
        is_fixed = isinstance(settings.train, str) or "split" in {**settings.args, **settings.train}
        found["valid"] = "valid" if takes_split and not is_fixed else "train"
    return found


def make_dataset(settings: CustomDataSettings, split: str) -> Any:
    """Builds the Dataset under a fixed seed, so that one that is made or split at random is the same on each worker."""
    factory = implementation(settings)
    given = resolve_env(getattr(settings, split), settings.kind, split)
    offered = accepted_arguments(factory, {"split": split, "train": split == "train"})
    keywords = given if isinstance(given, dict) else {}
    positional: tuple[str, ...] = ()
    if isinstance(given, str):  # A path goes to the first parameter, whatever that is called.
        positional = (given,)
        offered.pop(next(iter(inspect.signature(factory).parameters), ""), None)
    reseed(CPU, "dataset")
    try:
        dataset = call(factory, settings.kind, positional, {**offered, **settings.arguments(), **keywords})
    except OSError as error:
        raise SettingError(
            split, f"cannot be opened by {settings.kind}: {error}. Every node needs its files."
        ) from None
    if is_stream(dataset):
        return dataset
    if not _has_index(dataset):
        raise SettingError("kind", f"must make a Dataset or an IterableDataset, not a {type(dataset).__name__}.")
    if not len(dataset):
        raise SettingError(split, f"has no samples: {settings.kind} has the length 0. Check its arguments.")
    return dataset


def is_stream(dataset: Any) -> bool:
    """A generator counts too. A DataLoader does not, since it gives batches."""
    can_only_iterate = isinstance(dataset, Iterable) and not _has_index(dataset) and not isinstance(dataset, DataLoader)
    return isinstance(dataset, IterableDataset) or can_only_iterate


def _has_index(dataset: Any) -> bool:
    return hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")


def class_names(dataset: Any, label_key: Key | None = None) -> list[str]:
    """The Dataset's `classes`, or those that a Hugging Face dataset has for the labels under that key."""
    named = getattr(dataset.dataset if isinstance(dataset, Subset) else dataset, "classes", None)
    if named is None and label_key is not None and isinstance(features := getattr(dataset, "features", None), dict):
        named = getattr(features.get(label_key), "names", None)
    return list(map(str, named)) if isinstance(named, list | tuple) else []


def collate_of(settings: CustomDataSettings, dataset: Any) -> Collate:
    """The function that `data.collate` names, or else the Dataset's own, or else torch's."""
    if settings.collate:
        return cast(Collate, resolve_custom(settings.collate, "collate"))
    return getattr(dataset, "collate_fn", None) or getattr(dataset, "collate", None) or default_collate
