"""A node's copies of remote shards, named by their content and bounded in size. Its workers share them."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from raytrain.data.prepared.manifest import Shard
from raytrain.data.prepared.shards import file_sha256
from raytrain.storage.cache_folder import cache_folder
from raytrain.storage.filesystems import explained
from raytrain.storage.location import Location

_POLL_SECONDS = 0.005
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.(arrow|partial)")


class ShardCache:
    def __init__(self, limit_bytes: float) -> None:
        self._folder, self.limit = cache_folder() / "shards", limit_bytes

    @contextlib.contextmanager
    def holding(self, shard: Shard, remote: Location) -> Iterator[Path | None]:
        """A checked copy that no other worker evicts during the block, or None if the remote one is damaged.

        A map made in the block outlives the eviction.
        """
        path = self._folder / f"{shard.sha256}.arrow"
        with explained("cache a shard in", str(self._folder)):
            (self._folder / "locks").mkdir(parents=True, exist_ok=True)
            with self._lock(path).acquire(poll_interval=_POLL_SECONDS):
                sound = path.exists() and file_sha256(path) == shard.sha256
                if not sound:
                    remote.download(draft := path.with_suffix(".partial"))
                    if sound := file_sha256(draft) == shard.sha256:
                        draft.replace(path)
                    draft.unlink(missing_ok=True)
                if sound:
                    path.touch()
                yield path if sound else None
            # Not before: what is held cannot go, so only the last to let go can keep the limit.
            with FileLock(self._folder / "locks" / "evicting").acquire(poll_interval=_POLL_SECONDS):
                self._evict()

    def _lock(self, path: Path) -> FileLock:
        """Shards share a fixed number of lock files, since a lock file cannot safely be deleted."""
        return FileLock(self._folder / "locks" / path.name[:3])

    def _evict(self) -> None:
        """The longest unused go first. What a killed worker left half written counts, and goes the same way."""
        held = []
        for entry in os.scandir(self._folder):
            # RAYTRAIN_CACHE_DIR may name a folder whose `shards` holds a user's files too.
            if _OWN_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):
                    held.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        excess = sum(size for _, size, _ in held) - self.limit
        for _, size, path in sorted(held):
            if excess <= 0:
                return
            with contextlib.suppress(Timeout), self._lock(Path(path)).acquire(timeout=0):
                Path(path).unlink(missing_ok=True)
            excess -= size  # Even if it is held. Its holder evicts next, and newer copies need not go in its place.
