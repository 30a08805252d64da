"""Seeds, random numbers, and an epoch's order as a function of the seed.

The random numbers are our own, because NumPy does not promise its streams across releases.
"""

import functools
import hashlib
import math

import numpy as np

from raytrain.data.arrays import Array

ORDER_VERSION = 1
GROUP_BLOCKS = 16


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed from a hash of the parts, in their order."""
    return int.from_bytes(hashlib.sha256("/".join(map(str, parts)).encode()).digest()[:8]) >> 1


def permutation(count: int, *key: int | str) -> Array:
    """A random order of `count` indices. The hash is one-to-one, so the sort meets no ties."""
    return np.argsort(_hashes(0, count, key))


def uniform(start: int, stop: int, *key: int | str) -> Array:
    """Items `start` to `stop` of the key's endless sequence of random numbers in [0, 1)."""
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
    """A block shuffle finds any range of an epoch's order directly, with no state and no scan.

    The rows are cut into sections of `section_blocks` blocks. The sections are shuffled, and a cycle reads 16 of them
    side by side. A group is the next block of each section in the cycle, and its rows are shuffled. So consecutive
    batches touch few shards, and are soon done with each.
    """

    def __init__(self, count: int, block: int, seed: int, section_blocks: int = 1) -> None:
        self._count = count
        self._block = block
        self._seed = seed
        self._section_blocks = section_blocks
        self._sections = functools.lru_cache(2)(self._order_sections)
        self._group = functools.lru_cache(2)(self._order_group)

    def rows(self, epoch: int, start: int, stop: int) -> Array:
        """The rows at indices `start` to `stop` of an epoch's order."""
        first_rows, cycle_starts = self._sections(epoch)
        found = []
        while start < stop:
            cycle = int(np.searchsorted(cycle_starts, start, side="right")) - 1
            remaining = self._count - first_rows[cycle * GROUP_BLOCKS : (cycle + 1) * GROUP_BLOCKS]
            offsets = np.arange(self._section_blocks)[:, None] * self._block
            group_starts = cycle_starts[cycle] + np.minimum(remaining, offsets).sum(1)
            group = int(np.searchsorted(group_starts, start, side="right")) - 1
            found.append(self._group(epoch, cycle, group)[start - group_starts[group] : stop - group_starts[group]])
            start += len(found[-1])
        return np.concatenate(found)

    def _order_sections(self, epoch: int) -> tuple[Array, Array]:
        """The first row of each section in the epoch's order, and the index in that order where each cycle starts."""
        length = self._block * self._section_blocks
        first_rows = permutation(math.ceil(self._count / length), self._seed, "blocks", epoch) * length
        sizes = np.minimum(length, self._count - first_rows)
        return first_rows, (np.cumsum(sizes) - sizes)[::GROUP_BLOCKS]

    def _order_group(self, epoch: int, cycle: int, group: int) -> Array:
        """The shuffled rows of one group of a cycle."""
        first_rows, _ = self._sections(epoch)
        blocks = first_rows[cycle * GROUP_BLOCKS : (cycle + 1) * GROUP_BLOCKS] + group * self._block
        rows = np.concatenate([np.arange(first, min(first + self._block, self._count)) for first in blocks])
        return rows.take(permutation(len(rows), self._seed, "rows", epoch, cycle * self._section_blocks + group))
