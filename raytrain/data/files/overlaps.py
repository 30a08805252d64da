"""Gives a file that two splits find to one of them, so that held-out data is never trained on."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable

from raytrain.config.section import SettingError
from raytrain.data.files.sources import Files, Source, splits_among

NOT_HELD_OUT = "data.{} is the training file, so its figures are not of held-out data."
_ARCHIVES = (".npz", ".tar", ".tar.gz", ".tgz")

Entry = tuple[str, int]
"""A split, and the place of one name in its list."""


def without_overlaps(files: Files, note: Callable[[str], None]) -> Files:
    """A file goes to the name that singles it out. Where neither name does, it is held out."""
    if len(files) == 1:
        return files
    lost = _lost_files(files)
    kept: Files = {}
    for split, found in files.items():
        kept[split] = [file for file in found if file.identity not in lost[split, file.entry]]
        left_out = [file for file in found if file.identity in lost[split, file.entry]]
        if emptied := {file.entry for file in found} - {file.entry for file in kept[split]}:
            file = next(file for file in found if file.entry in emptied)
            raise SettingError(split, f"has only files that other splits name, such as {file}. Name other files.")
        if left_out:
            others = f" and {len(left_out) - 1:,} more" if len(left_out) > 1 else ""
            note(f"data.{split} leaves out {left_out[0]}{others}, which another split names.")
    for split in kept.keys() - {"train"}:
        _check_shared(split, kept[split], kept["train"], note)
    return kept


def is_named_twice(train: list[Source], other: list[Source]) -> bool:
    """Naming the one training file again is how people check that a model can learn at all."""
    return (
        len(train) == len(other) == 1 and train[0].named and other[0].named and train[0].identity == other[0].identity
    )


def is_archive(name: str) -> bool:
    """Only its reader can tell whether it holds several splits."""
    return name.lower().endswith(_ARCHIVES)


def _lost_files(files: Files) -> dict[Entry, set[Hashable]]:
    found: dict[Entry, set[Hashable]] = defaultdict(set)
    for split, listed in files.items():
        for file in listed:
            found[split, file.entry].add(file.identity)
    lost: dict[Entry, set[Hashable]] = defaultdict(set)
    for entry, rival in itertools.permutations(found, 2):
        if entry[0] == rival[0]:
            continue
        is_wider = found[entry] > found[rival]
        gives_way = entry[0] == "train" and not found[entry] <= found[rival]
        if is_wider or gives_way:
            lost[entry] |= found[entry] & found[rival]
    return lost


def _check_shared(split: str, held_out: list[Source], train: list[Source], note: Callable[[str], None]) -> None:
    """Both may name one archive or folder that holds several splits. Each reader then takes its own part."""
    trained = {file.identity for file in train}
    names = [file.relative for file in held_out if file.identity in trained]
    if not names or splits_among(names, strictly=True) or any(map(is_archive, names)):
        return
    if is_named_twice(train, held_out):
        note(NOT_HELD_OUT.format(split))
        return
    raise SettingError(
        split,
        f"has {names[0]}, and so has data.train, so it would not be held out. Name other files, or unset it. "
        "eval.splits=[train] scores the training data.",
    )
