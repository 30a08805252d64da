"""A split's rows, as if its shards were one array."""

import bisect
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from raytrain.data.prepared.manifest import Shard
from raytrain.data.prepared.shards import Array, Columns

_OPENED_AT_ONCE = 8


class Split:
    def __init__(
        self,
        open_shard: Callable[[Shard], Columns],
        shards: list[Shard],
        keep_open: int = 128,
        corpora: list[int] | None = None,
    ) -> None:
        self._open_shard, self._shards, self._keep_open = open_shard, shards, keep_open
        self._starts = np.cumsum([0, *(shard.count for shard in shards)], dtype=np.int64)
        self._bounds: list[int] = self._starts.tolist()
        self._open: OrderedDict[int, Columns] = OrderedDict()
        self._lock = threading.Lock()
        self._corpora = corpora or [len(self)]

    def __len__(self) -> int:
        return self._bounds[-1]

    def corpora(self) -> list["Corpus"]:
        """The parts of a mix."""
        ends = np.cumsum(self._corpora).tolist()
        return [Corpus(self, end - length, length) for end, length in zip(ends, self._corpora, strict=True)]

    def take(self, indices: Array) -> Columns:
        """The rows at `indices`, which may have any shape."""
        flat = indices.ravel()
        owners = np.searchsorted(self._starts, flat, side="right") - 1
        taken: Columns = {}
        for owner, shard in self._opened(np.unique(owners).tolist()).items():
            chosen = owners == owner
            for name, column in shard.items():
                if name not in taken:
                    taken[name] = np.empty((len(flat), *column.shape[1:]), column.dtype)
                taken[name][chosen] = column[flat[chosen] - self._starts[owner]]
        return {name: rows.reshape(*indices.shape, *rows.shape[1:]) for name, rows in taken.items()}

    def stretches(self, starts: Array, length: int, first: int = 0, ring: int | None = None) -> Columns:
        """`length` rows from each start, within the `ring` of rows that begins at `first`."""
        bounds, end = self._bounds, first + (ring or len(self))
        copies = []
        for row, start in enumerate((starts + first).tolist()):
            done = 0
            while done < length:
                owner = bisect.bisect_right(bounds, start) - 1
                count = min(length - done, bounds[owner + 1] - start, end - start)
                copies.append((row, done, owner, start - bounds[owner], count))
                done, start = done + count, first if start + count == end else start + count
        shards = self._opened({owner for _, _, owner, _, _ in copies})
        taken = {name: np.empty((len(starts), length), column.dtype) for name, column in shards[copies[0][2]].items()}
        for name, rows in taken.items():
            for row, done, owner, start, count in copies:
                rows[row, done : done + count] = shards[owner][name][start : start + count]
        return taken

    def column(self, name: str) -> Array:
        return np.concatenate([self._opened([index])[index][name].copy() for index in range(len(self._shards))])

    def _opened(self, indices: Iterable[int]) -> dict[int, Columns]:
        with self._lock:
            found = {index: self._open.get(index) for index in indices}
            missing = [index for index, shard in found.items() if shard is None]
            if len(missing) > 1:
                with ThreadPoolExecutor(_OPENED_AT_ONCE) as pool:
                    found.update(
                        zip(missing, pool.map(self._open_shard, [self._shards[each] for each in missing]), strict=True)
                    )
            opened = {index: shard or self._open_shard(self._shards[index]) for index, shard in found.items()}
            for index, shard in opened.items():
                self._open[index] = shard
                self._open.move_to_end(index)
            while len(self._open) > self._keep_open:
                self._open.popitem(last=False)
            return opened


@dataclass(frozen=True)
class Corpus:
    split: Split
    first: int
    length: int

    def __len__(self) -> int:
        return self.length

    def stretches(self, starts: Array, length: int) -> Columns:
        return self.split.stretches(starts, length, self.first, self.length)
