"""A node's cache of remote shards, and of the pieces of data that is read in place."""

import contextlib
import os
import re
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from raytrain.data.files.downloads import LOCK_POLL_SECONDS, drafted
from raytrain.storage.disk import cache_folder
from raytrain.storage.filesystems import storage_errors

_OWN_NAME = re.compile(r"[0-9a-f]{64}\.(arrow|piece|partial)")
_TABLES = """
CREATE TABLE copies (name TEXT PRIMARY KEY, size INTEGER, used INTEGER);
CREATE INDEX by_use ON copies (used);
CREATE TABLE total AS SELECT 0 AS size;
CREATE TRIGGER added AFTER INSERT ON copies BEGIN UPDATE total SET size = size + new.size; END;
CREATE TRIGGER removed AFTER DELETE ON copies BEGIN UPDATE total SET size = size - old.size; END;
"""


class ShardCache:
    """This keeps copies, named by their content, up to a limit in size. A node's workers share them.

    An index has each copy's size and last use. The folder is listed only to build one that is missing or damaged.
    """

    def __init__(self, limit_bytes: float) -> None:
        self.limit = limit_bytes
        self.folder = cache_folder() / "shards"
        self._locks = self.folder / "locks"
        self._index = self._locks / "index.sqlite"
        self._turn = threading.Lock()  # Threads wait here, since each would poll a lock file.

    @contextlib.contextmanager
    def holding(
        self, name: str, size: int, fill: Callable[[Path], None], is_sound: Callable[[Path], bool]
    ) -> Iterator[Path]:
        """Gives a copy that no other worker evicts during the block. A map of it outlives the eviction.

        Unless there is a sound one, `fill` writes it, in about `size` bytes.
        """
        path = self.folder / name
        with storage_errors("cache a shard in", str(self.folder)):
            self._locks.mkdir(parents=True, exist_ok=True)
            with self._lock(name).acquire(poll_interval=LOCK_POLL_SECONDS) as lock:
                if not (path.exists() and is_sound(path)):
                    # Entered first, so that what a killed worker leaves half written is evicted too.
                    self._update(lambda index: _enter(index, name, size, time.time_ns()))
                    with drafted(path) as draft:
                        fill(draft)
                use = name, path.stat().st_size, time.time_ns()
                yield path

                def release(index: sqlite3.Connection) -> None:
                    _enter(index, *use)
                    lock.release()  # Any sooner, the copy could be evicted and then entered as if it were there.
                    self._evict(index)

                # A held copy cannot be evicted, so only the last worker to let go of one can enforce the limit.
                self._update(release)

    def _lock(self, name: str) -> FileLock:
        """Copies share a fixed number of lock files, since a lock file cannot safely be deleted."""
        return FileLock(self._locks / name[:3])

    def _update(self, change: Callable[[sqlite3.Connection], None]) -> None:
        with self._turn, FileLock(self._locks / "evicting").acquire(poll_interval=LOCK_POLL_SECONDS):
            try:
                self._commit(change)
            except sqlite3.DatabaseError:  # It has no tables yet, or it is damaged.
                self._index.unlink(missing_ok=True)
                self._commit(self._list_folder, change)

    def _commit(self, *changes: Callable[[sqlite3.Connection], None]) -> None:
        """A connection must not cross a fork, so none stays open."""
        with contextlib.closing(sqlite3.connect(self._index)) as index, index:
            index.execute("PRAGMA synchronous = OFF")
            for change in changes:
                change(index)

    def _list_folder(self, index: sqlite3.Connection) -> None:
        index.executescript(f"BEGIN; {_TABLES}")
        for entry in os.scandir(self.folder):
            # RAYTRAIN_CACHE_DIR may name a folder whose `shards` holds a user's files too.
            if _OWN_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):
                    _enter(index, entry.name, entry.stat().st_size, entry.stat().st_mtime_ns)

    def _evict(self, index: sqlite3.Connection) -> None:
        """Deletes the least recently used copies down to the limit."""
        excess = index.execute("SELECT size FROM total").fetchone()[0] - self.limit
        evicted = []
        for name, size in index.execute("SELECT name, size FROM copies ORDER BY used"):
            if excess <= 0:
                break
            with contextlib.suppress(Timeout), self._lock(name).acquire(timeout=0):
                (self.folder / name).unlink(missing_ok=True)
                (self.folder / name).with_suffix(".partial").unlink(missing_ok=True)
                evicted.append((name,))
            excess -= size  # Even if it is held. Its holder evicts next, and newer copies need not go in its place.
        index.executemany("DELETE FROM copies WHERE name = ?", evicted)


def _enter(index: sqlite3.Connection, name: str, size: int, used: int) -> None:
    index.execute("DELETE FROM copies WHERE name = ?", (name,))
    index.execute("INSERT INTO copies VALUES (?, ?, ?)", (name, size, used))
