"""Whether a column's numbers survive in float32, which is what models take."""

import numpy as np

from raytrain.data.prepared.shards import Array

_SINGLE = np.finfo(np.float32)


def at_risk(numbers: Array) -> Array:
    """The different values, if they are large, tiny, or close together for their size. Others only round a little."""
    finite = numbers[np.isfinite(numbers)].astype(np.float64)
    peak = abs(finite).max(initial=0)
    is_safe = not peak or (float(_SINGLE.tiny) < peak < 2**16 and peak < 1000 * np.ptp(finite))
    return finite[:0] if is_safe else np.unique(finite)


def needs_float64(numbers: Array, must_be_exact: bool) -> bool:
    """Decimals that meet by chance, in their seventh digit, are no reason. Times and ids that merge are."""
    if not (distinct := at_risk(numbers)).size:
        return False
    if not float(_SINGLE.tiny) < abs(distinct).max() <= float(_SINGLE.max):
        return True
    rounded = distinct.astype(np.float32)
    if must_be_exact and (rounded != distinct).any():
        return True
    lost_gaps = np.diff(distinct)[np.diff(rounded) == 0]
    return bool((lost_gaps >= 1).any() or len(lost_gaps) > len(distinct) / 10)
