"""What fsspec does not do on a local disk: writes that are whole or absent, and listings that miss nothing."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

DRAFT_NAME = re.compile(r"\.[0-9a-f]{32}\.partial")


@contextmanager
def replacing(path: Path, exclusive: bool = False) -> Iterator[BinaryIO]:
    """A file that appears at `path` when the block ends. If `exclusive`, raises FileExistsError rather than replace."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except FileExistsError as error:
        raise NotADirectoryError(f"{error.filename} is a file, not a folder") from None
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if exclusive:
            _link(draft, path)
        else:
            draft.replace(path)
        _sync_folder(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def linked(source: Path, path: Path) -> bool:
    """Gives the file a second name, where the disk can and the name is free."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.link(source, path)
    except OSError:
        return False
    return True


def files_below(folder: str, ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """Follows links, but not in a circle. A folder that cannot be read is an error."""
    if (real := os.path.realpath(folder)) not in ancestors:
        for entry in list(os.scandir(folder)):
            yield from files_below(entry.path, (*ancestors, real)) if entry.is_dir() else [entry.path]


def _link(draft: Path, path: Path) -> None:
    try:
        os.link(draft, path)
    except FileExistsError:
        raise
    except OSError:
        # Some mounts have no hard links. There the name is claimed first, and is empty for a moment.
        path.touch(exist_ok=False)
        draft.replace(path)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
