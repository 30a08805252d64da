"""The order of samples that are read in place, which are fetched a piece of their file at a time."""

import functools
import math

import numpy as np

from raytrain.data.arrays import Array, Columns
from raytrain.data.batches.base import Position
from raytrain.data.batches.rows import ShuffledRows
from raytrain.data.batches.shuffle import permutation
from raytrain.data.prepared.split import Split

_TRACK_ROWS = 64
_WINDOW_BYTES = 128 << 20
_MIN_WINDOW_PIECES = 4
_MAX_WINDOW_PIECES = 128
_ALL_WINDOWS_BYTES = 8 << 30
_SHUFFLED_WHOLE_BYTES = 512 << 20
_SHUFFLED_WHOLE_ROWS = 1 << 20


class PieceRows(ShuffledRows):
    """Each epoch lines the pieces up in a new order, and gives a stretch of that line to each track of the batch.

    A track is some neighbouring rows of every batch. It goes through its stretch a window of many pieces at a time, and
    shuffles each window's rows. So a piece is needed only briefly, and only by the workers that have its track.
    """

    def __init__(self, split: Split, batch_size: int, seed: int, counts: Array, size: int) -> None:
        """`counts` are the split's rows in each piece, in their order, and `size` is the bytes of all those pieces."""
        super().__init__(split, batch_size, seed)
        self._seed = seed
        self._counts = counts
        self._firsts = np.cumsum(counts) - counts
        piece_bytes = size / len(counts)
        pieces = min(max(int(_WINDOW_BYTES / piece_bytes), _MIN_WINDOW_PIECES), _MAX_WINDOW_PIECES)
        if size <= _SHUFFLED_WHOLE_BYTES and len(split) <= _SHUFFLED_WHOLE_ROWS:
            pieces = len(counts)
        self._window_rows = math.ceil(pieces * len(split) / len(counts))
        limits = batch_size // _TRACK_ROWS, len(counts) // pieces, int(_ALL_WINDOWS_BYTES / (pieces * piece_bytes))
        tracks = max(1, min(limits))
        self._edges = np.arange(tracks + 1) * batch_size // tracks  # Each track's first row in a batch, and its end.
        full_batches, rest = divmod(len(split), batch_size)
        self._stretches = self._edges * full_batches + np.minimum(self._edges, rest)  # The same in the line.
        self._line = functools.lru_cache(2)(self._order_pieces)
        self._window = functools.lru_cache(2 * tracks)(self._order_window)

    def read(self, position: Position, start: int, stop: int) -> Columns:
        found = []
        while start < stop:
            track = int(np.searchsorted(self._edges, start, side="right")) - 1
            left, right = self._edges[track : track + 2].tolist()
            window, within = divmod(position.batch * (right - left) + start - left, self._window_length(track))
            found.append(self._window(position.epoch, track, window)[within : within + min(stop, right) - start])
            start += len(found[-1])
        return self._split.take(np.concatenate(found))

    def _window_length(self, track: int) -> int:
        """A track's windows are equally long, so that the last mixes as well as the others."""
        length = int(self._stretches[track + 1] - self._stretches[track])
        return math.ceil(length / math.ceil(length / self._window_rows))

    def _order_pieces(self, epoch: int) -> tuple[Array, Array]:
        """The pieces in the epoch's order, and where each starts in that line of rows."""
        order = permutation(len(self._counts), self._seed, "pieces", epoch)
        counts = self._counts[order]
        return order, np.cumsum(counts) - counts

    def _order_window(self, epoch: int, track: int, window: int) -> Array:
        """The shuffled rows of one window."""
        length = self._window_length(track)
        first = int(self._stretches[track]) + window * length
        length = min(length, int(self._stretches[track + 1]) - first)
        places = first + permutation(length, self._seed, "rows", epoch, track, window)
        order, starts = self._line(epoch)
        turns = np.searchsorted(starts, places, side="right") - 1
        rows: Array = self._firsts[order[turns]] + places - starts[turns]
        return rows


def trained_pieces(pieces: Split) -> tuple[Array, int]:
    """From the table of pieces, the training rows of each that has any, and the bytes of those pieces."""
    counts = pieces.column("trained")
    sizes = pieces.column("stop") - pieces.column("start")
    return counts[counts > 0], int(sizes[counts > 0].sum())
