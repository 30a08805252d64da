"""An epoch's order as a function of the seed, with no state and no scan.

Blocks of neighbouring rows are shuffled, and then the rows within each group of blocks. So a stretch of training
touches few shards. The random numbers are our own, because NumPy does not promise its streams across releases.
"""

import functools
import hashlib

import numpy as np

from raytrain.data.shards import Array

ORDER_VERSION = 1
GROUP_BLOCKS = 16


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.sha256("/".join(map(str, parts)).encode()).digest()[:8]) >> 1


def permutation(count: int, *key: int | str) -> Array:
    """Sorts by SplitMix64 (Steele, Lea and Flood, 2014). It is one-to-one, so there are no ties."""
    mixed = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(derive_seed(*key))
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.argsort(mixed ^ (mixed >> np.uint64(31)))


class Shuffle:
    def __init__(self, count: int, block: int, seed: int) -> None:
        self._count, self._block, self._seed = count, block, seed
        self._blocks = functools.lru_cache(2)(self._order_blocks)
        self._group = functools.lru_cache(2)(self._order_group)

    def rows(self, epoch: int, start: int, stop: int) -> Array:
        """The rows in places `start` to `stop` of an epoch."""
        _, starts = self._blocks(epoch)
        first, last = np.searchsorted(starts, [start, stop - 1], side="right") - 1
        groups = range(int(first), int(last) + 1)
        return np.concatenate([self._group(epoch, g)[max(0, start - starts[g]) : stop - starts[g]] for g in groups])

    def _order_blocks(self, epoch: int) -> tuple[Array, Array]:
        """The first row of each block in the epoch's order, and the place where each group starts."""
        firsts = permutation(-(-self._count // self._block), self._seed, "blocks", epoch) * self._block
        sizes = np.minimum(self._block, self._count - firsts)
        return firsts, (np.cumsum(sizes) - sizes)[::GROUP_BLOCKS]

    def _order_group(self, epoch: int, group: int) -> Array:
        firsts = self._blocks(epoch)[0][group * GROUP_BLOCKS : (group + 1) * GROUP_BLOCKS]
        rows = np.concatenate([np.arange(first, min(first + self._block, self._count)) for first in firsts])
        shuffled: Array = rows[permutation(len(rows), self._seed, "rows", epoch, group)]
        return shuffled
