"""Recognises the splits in names such as `train-00001.parquet` and `x_test`."""

import re
from collections.abc import Callable, Sequence

from raytrain.errors import InputError

_WORDS = {"train": "train|training|data_batch", "valid": "val|valid|validation|dev", "test": "test|testing|t10k"}


def split_of(name: str) -> str | None:
    found = [split for split, words in _WORDS.items() if re.search(f"(?<![a-z])({words})(?![a-z])", name.lower())]
    return found[0] if len(found) == 1 else None


def own_names(
    names: Sequence[str], split: str, where: str, note: Callable[[str], None], strictly: bool = False
) -> list[str]:
    """Of things named for several splits, this split's. Test data must never be trained on unasked.

    With `strictly`, they count as splits only if every one is so named: a folder of books may hold "The Train".
    """
    splits = {name: split_of(name) for name in names}
    present = set(filter(None, splits.values()))
    if len(present) < 2 or (strictly and None in splits.values()):
        return list(names)
    own = split if split in present else {"valid": "test", "test": "valid"}.get(split)
    if own not in present:
        problem = f"has {' and '.join(sorted(present))} data, and none for data.{split}"
        raise InputError(f"{where} {problem}. Name the files that it should take.")
    note(f"{where} holds several splits. data.{split} takes its {own} part.")
    return [name for name in names if splits[name] == own]
