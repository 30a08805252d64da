"""Gives a file that two splits find to one of them, so that held-out data is never trained on."""

import itertools
from collections import defaultdict
from collections.abc import Hashable

from raytrain.config.section import SettingError
from raytrain.data.files.sources import Files, Source, splits_among
from raytrain.data.notes import Note, first_and_count

NOT_HELD_OUT = "data.{} is the training file, so its figures are not of held-out data."
_ARCHIVES = (".npz", ".tar", ".tar.gz", ".tgz")

Entry = tuple[str, int]
"""One name in the config: its split, and its index in that split's list."""


def without_overlaps(files: Files, note: Note) -> Files:
    """Gives each shared file to the name that singles it out. Where neither name does, the file is held out."""
    if len(files) == 1:
        return files
    lost = _lost_files(files)
    kept: Files = {}
    for split, found in files.items():
        kept[split] = [file for file in found if file.identity not in lost[split, file.entry]]
        left_out = [file for file in found if file.identity in lost[split, file.entry]]
        entries = {file.entry for file in kept[split]}
        for file in left_out:
            if file.entry not in entries:
                raise SettingError(split, f"has only files that other splits name, such as {file}. Name other files.")
        if left_out:
            note(f"data.{split} leaves out {first_and_count(left_out)}, which another split names.")
    for split in kept.keys() - {"train"}:
        _check_shared(split, kept[split], kept["train"], note)
    return kept


def is_named_twice(train: list[Source], other: list[Source]) -> bool:
    """Whether a split names the one training file again, which is how people check that a model can learn at all."""
    if len(train) != 1 or len(other) != 1:
        return False
    return train[0].named and other[0].named and train[0].identity == other[0].identity


def is_archive(name: str) -> bool:
    """Whether a file may hold several splits, which only its reader can tell."""
    return name.lower().endswith(_ARCHIVES)


def _lost_files(files: Files) -> dict[Entry, set[Hashable]]:
    """For each name in the config, the files that it gives up to another split."""
    found: dict[Entry, set[Hashable]] = defaultdict(set)
    for split, listed in files.items():
        for file in listed:
            found[split, file.entry].add(file.identity)
    lost: dict[Entry, set[Hashable]] = defaultdict(set)
    for entry, other in itertools.permutations(found, 2):
        if entry[0] == other[0]:
            continue
        is_wider = found[entry] > found[other]
        is_training_overlap = entry[0] == "train" and not found[entry] <= found[other]
        if is_wider or is_training_overlap:
            lost[entry] |= found[entry] & found[other]
    return lost


def _check_shared(split: str, held_out: list[Source], train: list[Source], note: Note) -> None:
    """Refuses files that are still in both splits, unless they hold several splits and each takes its own part."""
    names = _shared_names(held_out, train)
    if not splits_among(names, strictly=True) and not any(map(is_archive, names)):
        require_apart(split, held_out, train, note)


def _shared_names(held_out: list[Source], train: list[Source]) -> list[str]:
    trained = {file.identity for file in train}
    return [file.relative for file in held_out if file.identity in trained]


def require_apart(split: str, held_out: list[Source], train: list[Source], note: Note) -> None:
    if not (names := _shared_names(held_out, train)):
        return
    if is_named_twice(train, held_out):
        note(NOT_HELD_OUT.format(split))
        return
    raise SettingError(
        split,
        f"has {names[0]}, and so has data.train, so it would not be held out. Name other files, or unset it. "
        "eval.splits=[train] scores the training data.",
    )
