"""Reads image files that lie in a folder for each class."""

import re
from collections import Counter
from collections.abc import Iterator

from raytrain.data.files.sources import Source, split_of
from raytrain.data.images.examples import Example, as_label
from raytrain.errors import InputError


def read_folders(files: list[Source], split: str) -> Iterator[Example]:
    """An image's class is the first folder below the one named, or else the folder that it is in."""
    loose = [file for file in files if "/" not in file.relative and not file.named]
    if loose and any("/" in file.relative for file in files):
        raise InputError(f"{loose[0]} is beside the class folders, so it has no class. Move it into one, or remove it.")
    paths = [file.relative.split("/")[:-1] or [file.location.parent.name] for file in files]
    if splits := _split_folders(set(map(tuple, paths))):
        root = files[0].location.url.removesuffix(files[0].relative)
        raise InputError(
            f"{root} holds the splits {' and '.join(splits)}, not classes. Name one of them in data.{split}, "
            "as in photos/train or photos/*/train. If such a folder is a class, rename it."
        )
    for file, path in zip(files, paths, strict=True):
        yield Example(str(file), file, as_label(path[0], str(file)))


def _split_folders(paths: set[tuple[str, ...]]) -> list[str]:
    """The folders that stand for splits and not for classes, going by the whole tree.

    A name alone does not tell: there are classes called train, test_tube, and valid beside invalid.
    """
    tops = sorted({path[0] for path in paths})
    if len(tops) > 1 and all(map(split_of, tops)):  # train/, test/
        return tops
    subfolders = {path[:2] for path in paths if len(path) > 1}
    below = Counter(top for top, _ in subfolders)
    if any(_bare_split(top) or (split_of(top) and count > 1) for top, count in below.items()):  # train/cat/
        return list(filter(split_of, tops))
    # cat/, dog/, test/
    if len(tops) > 1 and {"valid", "test"} & set(map(_bare_split, tops)) and "invalid" not in map(str.lower, tops):
        return list(filter(_bare_split, tops))
    inner = {name for path in paths for name in path[1:] if _bare_split(name)}  # cat/train/, cat/val/
    return sorted(inner) if len(set(map(_bare_split, inner))) > 1 else []


def _bare_split(folder: str) -> str | None:
    """The split that a name such as `test`, `val2017` or `training_set` stands for, if it says nothing else."""
    return split_of(re.sub(r"images?|imgs?|data|set|[\d\W_]", "", folder.lower()))
