"""Reads rows from shards: verifies a shard's file, maps it into memory, and takes rows across a split's shards."""

import bisect
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from raytrain.data.arrays import Array, Columns
from raytrain.data.files.downloads import ChecksumError, download_checked, file_sha256
from raytrain.data.prepared.cache import ShardCache
from raytrain.data.prepared.manifest import Shard, damaged
from raytrain.storage.location import Location

MAX_OPEN_SHARDS = 256
_OPENED_AT_ONCE = 8


def open_shard(folder: Location, cache: ShardCache, shard: Shard) -> Columns:
    """Checks a shard against its SHA-256 and maps it. A remote one is first copied to the node's cache."""
    file = folder / shard.file

    def is_sound(path: Path) -> bool:
        return path.is_file() and file_sha256(path) == shard.sha256

    if file.is_local:
        if is_sound(Path(file.url)):
            return map_shard(Path(file.url))
        raise damaged(folder, shard.file)
    try:
        with cache.holding(
            f"{shard.sha256}.arrow", shard.size, partial(download_checked, file, shard.sha256), is_sound
        ) as copy:
            return map_shard(copy)
    except ChecksumError:
        raise damaged(folder, shard.file) from None


def map_shard(source: Path | bytes) -> Columns:
    """A shard's columns, as read-only arrays over the file's own pages."""
    content = pa.memory_map(str(source)) if isinstance(source, Path) else source
    batch = pa.ipc.open_file(content).get_batch(0)
    return {
        name: column.to_numpy_ndarray() if isinstance(column, pa.FixedShapeTensorArray) else column.to_numpy(False)
        for name, column in zip(batch.schema.names, batch.columns, strict=True)
    }


class Split:
    """A split reads its shards as if they were one array of rows, and keeps the most recently used ones open."""

    def __init__(
        self,
        open_shard: Callable[[Shard], Columns],
        shards: list[Shard],
        keep_open: int = MAX_OPEN_SHARDS,
        corpora: list[int] | None = None,
    ) -> None:
        self._open_shard = open_shard
        self._shards = shards
        self._keep_open = keep_open
        # Each shard's first row, and then the total. NumPy searches the array, and bisect is quicker on the list.
        self._starts = np.cumsum([0, *(shard.count for shard in shards)], dtype=np.int64)
        self._bounds: list[int] = self._starts.tolist()
        self._open: OrderedDict[int, Columns] = OrderedDict()
        self._lock = threading.Lock()
        self._corpora = corpora or [len(self)]

    def __len__(self) -> int:
        return self._bounds[-1]

    def take(self, indices: Array) -> Columns:
        """Copies the rows at `indices`, which may have any shape."""
        flat = indices.ravel()
        shard_of_row = np.searchsorted(self._starts, flat, side="right") - 1
        taken: Columns = {}
        for index, shard in self._opened(np.unique(shard_of_row).tolist()).items():
            chosen = shard_of_row == index
            for name, column in shard.items():
                if name not in taken:
                    taken[name] = np.empty((len(flat), *column.shape[1:]), column.dtype)
                taken[name][chosen] = column[flat[chosen] - self._starts[index]]
        return {name: rows.reshape(*indices.shape, *rows.shape[1:]) for name, rows in taken.items()}

    def spans(self, starts: Array, length: int, first: int = 0, ring: int | None = None) -> Columns:
        """Copies `length` consecutive rows from each start, so that each column is (len(starts), length).

        Reading wraps around at the end of the split, or of the `ring` rows that begin at `first`.
        """
        bounds = self._bounds
        end = first + (ring or len(self))
        copies = []
        for row, start in enumerate((starts + first).tolist()):
            done = 0
            while done < length:
                index = bisect.bisect_right(bounds, start) - 1
                count = min(length - done, bounds[index + 1] - start, end - start)
                copies.append((index, start - bounds[index], count, row, done))
                done += count
                start = first if start + count == end else start + count
        shards = self._opened({copy[0] for copy in copies})
        taken = {}
        for name, column in next(iter(shards.values())).items():
            rows = np.empty((len(starts), length), column.dtype)
            for index, start, count, row, done in copies:
                rows[row, done : done + count] = shards[index][name][start : start + count]
            taken[name] = rows
        return taken

    def column(self, name: str) -> Array:
        """All of one column. Each shard's part is copied, so that the shard can be closed."""
        return np.concatenate([self._opened([index])[index][name].copy() for index in range(len(self._shards))])

    def corpora(self) -> list["Corpus"]:
        """The texts that `data.weights` mixes, or else the whole split as one."""
        bounds = itertools.accumulate(self._corpora, initial=0)
        return [Corpus(self, first, end - first) for first, end in itertools.pairwise(bounds)]

    def _opened(self, indices: Collection[int]) -> dict[int, Columns]:
        """Opens these shards, several at once, and closes the least recently used beyond the limit."""
        with self._lock:
            missing = {index: self._shards[index] for index in indices if index not in self._open}
            if len(missing) > 1:
                with ThreadPoolExecutor(_OPENED_AT_ONCE) as pool:
                    self._open.update(zip(missing, pool.map(self._open_shard, missing.values()), strict=True))
            opened = {}
            for index in indices:
                if index not in self._open:
                    self._open[index] = self._open_shard(missing[index])
                self._open.move_to_end(index)
                opened[index] = self._open[index]
            while len(self._open) > self._keep_open:
                self._open.popitem(last=False)
            return opened


@dataclass(frozen=True)
class Corpus:
    """A corpus is the range of a split's rows that holds one text of a mix."""

    split: Split
    first: int
    length: int

    def __len__(self) -> int:
        return self.length

    def spans(self, starts: Array, length: int) -> Columns:
        return self.split.spans(starts, length, self.first, self.length)
