"""Expands the brace patterns by which shards are named, such as `train-{0000..1023}.tar`."""

import itertools
import re

from raytrain.config.section import SettingError

MAX_NAMES = 1_000_000


def expand_braces(split: str, name: str) -> list[str]:
    """The names that a pattern stands for, in its order. Any other name stands for itself."""
    if "{" not in name:
        return [name]
    from braceexpand import braceexpand

    too_many = SettingError(split, f"is {name}, which stands for over {MAX_NAMES:,} files. Name fewer.")
    # The library would build each range whole before it gave the first name.
    ranges = re.findall(r"\{(-?\d+)\.\.(-?\d+)", name)
    if sum(abs(int(last) - int(first)) for first, last in ranges) > MAX_NAMES:
        raise too_many
    try:
        names = list(itertools.islice(braceexpand(name, escape=False), MAX_NAMES + 1))
    except ValueError:  # A brace has no partner.
        return [name]
    if len(names) > MAX_NAMES:
        raise too_many
    return names
