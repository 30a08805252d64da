"""A node's cache of remote shards."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from raytrain.data.files.downloads import LOCK_POLL_SECONDS, locked_download
from raytrain.data.prepared.manifest import Shard
from raytrain.storage.disk import cache_folder
from raytrain.storage.filesystems import storage_errors
from raytrain.storage.location import Location

_OWN_NAME = re.compile(r"[0-9a-f]{64}\.(arrow|partial)")


class ShardCache:
    """This keeps copies of shards, named by their content, up to a limit in size. A node's workers share them."""

    def __init__(self, limit_bytes: float) -> None:
        self.limit = limit_bytes
        self._folder = cache_folder() / "shards"
        self._locks = self._folder / "locks"

    @contextlib.contextmanager
    def holding(self, shard: Shard, remote: Location) -> Iterator[Path]:
        """Gives a checked copy that no other worker evicts during the block. A map of it outlives the eviction."""
        path = self._folder / f"{shard.sha256}.arrow"
        with storage_errors("cache a shard in", str(self._folder)):
            self._locks.mkdir(parents=True, exist_ok=True)
            with locked_download(remote, path, self._lock(path), shard.sha256):
                path.touch()
                yield path
            # A held copy cannot be evicted, so only the last worker to let go of one can enforce the limit.
            with FileLock(self._locks / "evicting").acquire(poll_interval=LOCK_POLL_SECONDS):
                self._evict()

    def _lock(self, path: Path) -> FileLock:
        """Shards share a fixed number of lock files, since a lock file cannot safely be deleted."""
        return FileLock(self._locks / path.name[:3])

    def _evict(self) -> None:
        """Deletes the least recently used files down to the limit, even those a killed worker left half written."""
        files = []
        for entry in os.scandir(self._folder):
            # RAYTRAIN_CACHE_DIR may name a folder whose `shards` holds a user's files too.
            if _OWN_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        excess = sum(size for _, size, _ in files) - self.limit
        for _, size, path in sorted(files):
            if excess <= 0:
                return
            with contextlib.suppress(Timeout), self._lock(Path(path)).acquire(timeout=0):
                Path(path).unlink(missing_ok=True)
            excess -= size  # Even if it is held. Its holder evicts next, and newer copies need not go in its place.
