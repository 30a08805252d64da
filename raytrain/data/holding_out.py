"""Chooses the examples to validate on when `data.valid` is unset.

Examples with equal inputs stay on one side, or validation would score what was learnt.
"""

from collections import Counter

import numpy as np

from raytrain.config.data import DataSettings
from raytrain.data.arrays import Array
from raytrain.data.batches.shuffle import permutation
from raytrain.data.notes import Note


def hold_out(digests: Array, classes: Array, count: int, note: Note) -> Array:
    """Returns a mask of about `count` rows to hold out. Rows with equal `digests` form a group, which is never divided.

    It takes the first groups that fit, with the same share of each class, and leaves each class a row to train on.
    Of `classes` that are vectors (rows, classes), each row counts for its rarest.
    """
    if count <= 0:
        return np.zeros(len(digests), bool)
    if classes.ndim == 2:
        by_rarity = np.argsort(classes.sum(0), kind="stable")
        classes = np.where(classes.any(1), classes[:, by_rarity].argmax(1), len(by_rarity))
    _, firsts, groups, sizes = np.unique(digests, return_index=True, return_inverse=True, return_counts=True)
    totals = np.bincount(classes)
    quotas = _quotas(totals, count)
    held = np.zeros(len(sizes), bool)
    by_group = classes[np.argsort(groups)]
    ends = np.cumsum(sizes)
    for group in np.argsort(firsts):
        needed = Counter(by_group[ends[group] - sizes[group] : ends[group]].tolist()).items()
        if all(times <= quotas[label] for label, times in needed):
            held[group] = True
            for label, times in needed:
                quotas[label] -= times
            count -= sizes[group]
            if not count:
                break
    spare = np.flatnonzero(2 * sizes < totals[classes[firsts]])
    if spare.size and not held.any():
        held[spare[sizes[spare].argmin()]] = True  # A few rows too many serve better than no validation.
    rows: Array = held[groups]
    if rows.any():
        note(f"data.valid is unset, so {rows.sum():,} of {len(rows):,} examples are held out to validate.")
    else:
        note("data.valid is unset, and too few examples differ to hold any out. There is no validation.")
    return rows


def hold_out_at_random(digests: Array, settings: DataSettings, note: Note) -> Array:
    """Like `hold_out`, in a fixed random order and without classes. It is for rows that may be sorted."""
    order = permutation(len(digests), "held out")
    held = np.zeros(len(digests), bool)
    held[order] = hold_out(digests[order], np.zeros_like(order), settings.held_out(len(digests)), note)
    return held


def _quotas(totals: Array, count: int) -> Array:
    """How many of `count` rows each class gives, from the `totals` that the classes have."""
    exact = totals * count / totals.sum()
    quotas: Array = exact.astype(np.int64)
    # Classes with none yet come first, and then the largest remainders.
    for label in np.lexsort((quotas - exact, quotas > 0)):
        if quotas.sum() < count and quotas[label] < min(exact[label], totals[label] - 1):
            quotas[label] += 1
    return quotas
