"""Finds the time between saves for `checkpoint.every_seconds: auto`, from what the last saves have cost."""

import statistics
from collections import deque

from raytrain.runs.saving import WriteCost

_SHARE_OF_TIME = 0.01
_MIN_SECONDS = 5.0
_SHARE_OF_STORE = 0.1  # Uploads share the network with the gradients, and a bucket charges for each request.
_MAX_SECONDS_FOR_STORE = 120.0  # A write that has waited out an outage says little about the next.
_GUESSED_BYTES_PER_SECOND = 5e8
_REMEMBERED = 5


class Pacer:
    """Spaces saves so that they take 1% of the time.

    A save costs the step's pause and all the processor time of its write. On a machine with no idle core, that time
    is taken from a worker, and the others wait for that one.
    """

    def __init__(self, weight_bytes: int) -> None:
        """Until a save has been timed, its cost is guessed from the size of the weights that this rank trains."""
        self.seconds = max(_MIN_SECONDS, weight_bytes / _GUESSED_BYTES_PER_SECOND / _SHARE_OF_TIME)
        self._intervals: deque[float] = deque(maxlen=_REMEMBERED)

    def observe(self, pause: float, write: WriteCost) -> None:
        for_processor = (pause + write.processor_seconds) / _SHARE_OF_TIME
        for_store = min(write.seconds / _SHARE_OF_STORE, _MAX_SECONDS_FOR_STORE)
        self._intervals.append(max(_MIN_SECONDS, for_processor, for_store))
        self.seconds = statistics.median(self._intervals)
