"""A node's copies of remote shards, named by their content and bounded in size."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from raytrain.data.manifest import Shard
from raytrain.data.shards import file_sha256
from raytrain.storage.filesystems import explained
from raytrain.storage.location import Location


class ShardCache:
    def __init__(self, limit_bytes: float) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "raytrain"
        self._folder = Path(os.environ.get("RAYTRAIN_CACHE_DIR") or default) / "shards"
        self._limit = limit_bytes

    @contextlib.contextmanager
    def holding(self, shard: Shard, remote: Location) -> Iterator[Path]:
        """A copy that no other worker evicts during the block. A map made then outlives the eviction."""
        path = self._folder / f"{shard.sha256}.arrow"
        with explained("cache a shard in", str(self._folder)):
            self._folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self._folder / "lock"):
                if not path.exists() or file_sha256(path) != shard.sha256:
                    self._make_room(shard.size)
                    remote.download(draft := self._folder / "partial")
                    draft.replace(path)
                path.touch()
                yield path

    def _make_room(self, size: int) -> None:
        held = [(path.stat(), path) for path in self._folder.glob("*.arrow")]
        total = size + sum(stat.st_size for stat, _ in held)
        for stat, path in sorted(held, key=lambda item: item[0].st_mtime_ns):
            if total <= self._limit:
                return
            path.unlink()
            total -= stat.st_size
