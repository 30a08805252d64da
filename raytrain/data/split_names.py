"""Recognises the splits in names such as `train-00001.parquet` and `x_test`."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence

from raytrain.errors import InputError

_WORDS = {"train": "train|training|data_batch", "valid": "val|valid|validation|dev", "test": "test|testing|t10k"}
_PATTERNS = {split: re.compile(f"(?<![a-z])({words})(?![a-z])") for split, words in _WORDS.items()}
_NUMBERING = re.compile(r"[0-9a-f]{8,}|\d+")


def split_of(name: str) -> str | None:
    found = [split for split, pattern in _PATTERNS.items() if pattern.search(name.lower())]
    return found[0] if len(found) == 1 else None


def splits_among(names: Sequence[str], strictly: bool) -> dict[str, str]:
    """The split of each name that has one. Empty unless there are several splits.

    A folder of books may hold "The Train". So with `strictly`, where some names have no split, only those count that
    differ from another in nothing but the split and the numbering.
    """
    splits = {name: split for name in names if (split := split_of(name))}
    if strictly and len(splits) < len(names):
        shapes = {name: _NUMBERING.sub("", _PATTERNS[split].sub("*", name.lower())) for name, split in splits.items()}
        by_shape = defaultdict(set)
        for name, shape in shapes.items():
            by_shape[shape].add(splits[name])
        splits = {name: split for name, split in splits.items() if len(by_shape[shapes[name]]) > 1}
    return splits if len(set(splits.values())) > 1 else {}


def own_names(
    names: Sequence[str], split: str, where: str, note: Callable[[str], None], strictly: bool = False
) -> list[str]:
    """Of things named for several splits, this split's. With `strictly`, training also takes those named for none."""
    splits = splits_among(names, strictly)
    if not splits:
        return list(names)
    present = set(splits.values())
    unnamed = "train" if strictly else None
    own = split if split in present else {"valid": "test", "test": "valid", "train": unnamed}.get(split)
    chosen = [name for name in names if own and splits.get(name, unnamed) == own]
    if not chosen:
        problem = f"has {' and '.join(sorted(present))} data, and none for data.{split}"
        raise InputError(f"{where} {problem}. Name the files that it should take.")
    note(f"{where} holds several splits. data.{split} takes its {own} part.")
    return chosen
