"""An epoch's order as a function of the seed, with no state and no scan.

The rows are cut into runs, which are shuffled and read 16 at a time, side by side. A group is the next block of each of
those runs, and its rows are shuffled. So a stretch of training touches few shards, and soon has done with each.
The random numbers are our own, because NumPy does not promise its streams across releases.
"""

import functools
import hashlib

import numpy as np

from raytrain.data.prepared.shards import Array

ORDER_VERSION = 1
GROUP_BLOCKS = 16


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.sha256("/".join(map(str, parts)).encode()).digest()[:8]) >> 1


def permutation(count: int, *key: int | str) -> Array:
    """The hash is one-to-one, so there are no ties."""
    return np.argsort(_hashes(0, count, key))


def uniform(start: int, stop: int, *key: int | str) -> Array:
    """Those places of an endless sequence of numbers from 0 to just under 1."""
    return (_hashes(start, stop, key) >> np.uint64(12)) / 2.0**52


def _hashes(start: int, stop: int, key: tuple[int | str, ...]) -> Array:
    """SplitMix64 (Steele, Lea and Flood, 2014)."""
    counters = np.arange(start + 1, stop + 1, dtype=np.uint64)
    mixed = counters * np.uint64(0x9E3779B97F4A7C15) + np.uint64(derive_seed(*key))
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    hashes: Array = mixed ^ (mixed >> np.uint64(31))
    return hashes


class Shuffle:
    def __init__(self, count: int, block: int, seed: int, run_blocks: int = 1) -> None:
        self._count, self._block, self._seed, self._run_blocks = count, block, seed, run_blocks
        self._runs = functools.lru_cache(2)(self._order_runs)
        self._group = functools.lru_cache(2)(self._order_group)

    def rows(self, epoch: int, start: int, stop: int) -> Array:
        """The rows in places `start` to `stop` of an epoch."""
        firsts, starts = self._runs(epoch)
        found = []
        while start < stop:
            sweep = int(np.searchsorted(starts, start, side="right")) - 1
            sizes = self._count - firsts[sweep * GROUP_BLOCKS : (sweep + 1) * GROUP_BLOCKS]
            offsets = np.arange(self._run_blocks)[:, None] * self._block
            group_starts = starts[sweep] + np.minimum(sizes, offsets).sum(1)
            level = int(np.searchsorted(group_starts, start, side="right")) - 1
            found.append(self._group(epoch, sweep, level)[start - group_starts[level] : stop - group_starts[level]])
            start += len(found[-1])
        return np.concatenate(found)

    def _order_runs(self, epoch: int) -> tuple[Array, Array]:
        """The first row of each run in the epoch's order, and the place where each 16 of them start."""
        length = self._block * self._run_blocks
        firsts = permutation(-(-self._count // length), self._seed, "blocks", epoch) * length
        sizes = np.minimum(length, self._count - firsts)
        return firsts, (np.cumsum(sizes) - sizes)[::GROUP_BLOCKS]

    def _order_group(self, epoch: int, sweep: int, level: int) -> Array:
        firsts = self._runs(epoch)[0][sweep * GROUP_BLOCKS : (sweep + 1) * GROUP_BLOCKS] + level * self._block
        rows = np.concatenate([np.arange(first, min(first + self._block, self._count)) for first in firsts])
        shuffled: Array = rows[permutation(len(rows), self._seed, "rows", epoch, sweep * self._run_blocks + level)]
        return shuffled
