"""Makes the user's Dataset for a split."""

import inspect
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset, default_collate

from raytrain.config.data import CustomDataSettings
from raytrain.config.environment import supplied
from raytrain.config.importing import call, implementation, resolve_own, wanted_by
from raytrain.config.section import SettingError
from raytrain.rng import CPU, reseed


def origins(settings: CustomDataSettings) -> dict[str, str]:
    """For each split, the one whose Dataset it is read from. One that takes a `split` has a `valid` of its own."""
    found = {split: split for split in settings.given()}
    if "valid" not in found and settings.valid_fraction:
        given = {**settings.args, **(settings.train if isinstance(settings.train, dict) else {})}
        takes_split = "split" in inspect.signature(implementation(settings)).parameters and "split" not in given
        found["valid"] = "valid" if takes_split and not isinstance(settings.train, str) else "train"
    return found


def make_dataset(settings: CustomDataSettings, split: str) -> Any:
    """Under a fixed seed, so that one that makes or splits its data at random is the same on every worker."""
    factory = implementation(settings)
    own = supplied(getattr(settings, split), settings.kind, split)
    leading, arguments = ((own,), {}) if isinstance(own, str) else ((), own or {})
    offered = wanted_by(factory, {"split": split, "train": split == "train"})
    if leading:
        offered.pop(next(iter(inspect.signature(factory).parameters), ""), None)
    reseed(CPU, "dataset")
    try:
        dataset = call(factory, settings.kind, leading, {**offered, **settings.arguments(), **arguments})
    except OSError as error:
        raise SettingError(
            split, f"cannot be opened by {settings.kind}: {error}. Every node needs its files."
        ) from None
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise SettingError("kind", "must make a Dataset with __len__ and __getitem__. A stream cannot resume exactly.")
    if not len(dataset):
        raise SettingError(split, f"has no samples: {settings.kind} has the length 0. Check its arguments.")
    return dataset


def collate_of(settings: CustomDataSettings, dataset: Any) -> Callable[[list[Any]], Any]:
    collate: Callable[[list[Any]], Any] = (
        resolve_own(settings.collate, "collate")
        if settings.collate
        else getattr(dataset, "collate_fn", None) or getattr(dataset, "collate", None) or default_collate
    )
    return collate
