"""Chooses the rows to validate on. Rows with equal inputs stay together, or validation would score what was learnt."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from raytrain.data.batches.shuffle import permutation
from raytrain.data.prepared.shards import Array


def hold_out(digests: Array, classes: Array, count: int, note: Callable[[str], None]) -> Array:
    """Marks up to `count` rows, the first that fit, with the same share of each class. Each keeps a row to train on."""
    if count <= 0:
        return np.zeros(len(digests), bool)
    _, firsts, groups, sizes = np.unique(digests, return_index=True, return_inverse=True, return_counts=True)
    totals = np.bincount(classes)
    room = _quotas(totals, count)
    held = np.zeros(len(sizes), bool)
    by_group, ends = classes[np.argsort(groups)], np.cumsum(sizes)
    for group in np.argsort(firsts):
        needed = Counter(by_group[ends[group] - sizes[group] : ends[group]].tolist()).items()
        if all(times <= room[label] for label, times in needed):
            held[group] = True
            for label, times in needed:
                room[label] -= times
            if not (count := count - sizes[group]):
                break
    if not held.any() and (spare := np.flatnonzero(2 * sizes < totals[classes[firsts]])).size:
        held[spare[sizes[spare].argmin()]] = True  # A few rows too many serve better than no validation.
    rows: Array = held[groups]
    if rows.any():
        note(f"data.valid is unset, so {rows.sum():,} of {len(rows):,} examples are held out to validate.")
    else:
        note("data.valid is unset, and too few examples differ to hold any out. There is no validation.")
    return rows


def hold_out_at_random(digests: Array, count: int, note: Callable[[str], None]) -> Array:
    """For rows that may be sorted."""
    order = permutation(len(digests), "held out")
    held = np.zeros(len(digests), bool)
    held[order] = hold_out(digests[order], np.zeros_like(order), count, note)
    return held


def _quotas(totals: Array, count: int) -> Array:
    exact = totals * count / totals.sum()
    quotas: Array = exact.astype(np.int64)
    # Classes with none yet come first, and then the largest remainders.
    for label in np.lexsort((quotas - exact, quotas > 0)):
        if quotas.sum() < count and quotas[label] < min(exact[label], totals[label] - 1):
            quotas[label] += 1
    return quotas
