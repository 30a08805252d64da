"""Web addresses are downloaded once for each machine, and again only if the server has another version."""

import hashlib
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from raytrain.data.prepared.shards import file_sha256
from raytrain.errors import InputError
from raytrain.storage.cache_folder import cache_folder
from raytrain.storage.filesystems import explained
from raytrain.storage.location import Location

_SECONDS_BETWEEN_NOTES = 3


def cached_download(location: Location, version: Any, sha256: str | None, note: Callable[[str], None]) -> Path:
    folder = cache_folder() / "downloads"
    path = folder / (sha256 or hashlib.sha256(json.dumps([location.url, version]).encode()).hexdigest())
    with explained("keep a download in", str(folder)):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists() or (sha256 and file_sha256(path) != sha256):
                note(f"Downloading {location}...")
                draft = path.with_suffix(".partial")
                try:
                    location.download(draft, _progress(note))
                    require_digest(draft, sha256, str(location))
                    draft.replace(path)
                finally:
                    draft.unlink(missing_ok=True)
    return path


def require_digest(path: Path, sha256: str | None, name: str) -> None:
    if sha256 and (found := file_sha256(path)) != sha256:
        raise InputError(f"{name} has the SHA-256 {found}, not {sha256}. If you trust the new file, change #sha256=.")


def _progress(note: Callable[[str], None]) -> Callable[[int, int | None], None]:
    due = time.monotonic() + _SECONDS_BETWEEN_NOTES

    def show(done: int, size: int | None) -> None:
        nonlocal due
        if time.monotonic() > due:
            due = time.monotonic() + _SECONDS_BETWEEN_NOTES
            note(f"Downloaded {done / 1e6:,.0f}{f' of {size / 1e6:,.0f}' if size else ''} MB.")

    return show
