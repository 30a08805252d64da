"""The local disk: atomic writes, listings that miss nothing, and this machine's cache folder."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

DRAFT_NAME = re.compile(r"\.[0-9a-f]{32}\.partial")


@contextmanager
def atomic_write(path: Path, exclusive: bool = False) -> Iterator[BinaryIO]:
    """Opens a temporary file, which is synced and moved to `path` when the block ends.

    If `exclusive`, it raises FileExistsError rather than replace a file.
    """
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
            _create_exclusively(draft, path)
        else:
            draft.replace(path)
        _sync_folder(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def try_link(source: Path, path: Path) -> bool:
    """Makes `path` a hard link to `source`, and returns whether that could be done."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.link(source, path)
    except OSError:
        return False
    return True


def files_below(folder: str, ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """Yields every file below the folder. It follows links, but not in a circle, and raises if it cannot list one."""
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    for entry in list(os.scandir(folder)):
        if entry.is_dir():
            yield from files_below(entry.path, (*ancestors, real))
        else:
            yield entry.path


def _create_exclusively(draft: Path, path: Path) -> None:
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


def cache_folder() -> Path:
    """Returns the folder in which this machine caches shards, downloads and whatever else it can get again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "raytrain"
    return Path(os.environ.get("RAYTRAIN_CACHE_DIR") or default)
