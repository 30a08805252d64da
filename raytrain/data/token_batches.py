"""Token streams as batches: side by side for models that carry state, and as shuffled windows for the rest."""

from collections.abc import Iterator

import numpy as np

from raytrain.config.section import SettingError
from raytrain.data.batches import Batches, Lanes, LaneSizes, Position
from raytrain.data.dataset import Split
from raytrain.data.shards import Array, Columns
from raytrain.data.shuffle import Shuffle, derive_seed

_BLOCK_TOKENS = 1 << 22
_BLOCK_WINDOWS = 1 << 16


class ParallelStreams(Batches):
    """The text is cut into `batch_size` equal rows, and each batch is the next window of every row."""

    def __init__(self, split: Split, batch_size: int, window: int) -> None:
        self._split, self.batch_size, self._window = split, batch_size, window
        self._length = len(split) // batch_size
        self.per_epoch = (self._length - 1) // window
        _require_a_batch(self, split, batch_size * (window + 1))

    def read(self, position: Position, start: int, stop: int) -> Columns:
        return _windows(
            self._split, np.arange(start, stop) * self._length + position.batch * self._window, self._window
        )


class ShuffledWindows(Batches):
    """The text is a ring, cut into windows from a new point each epoch. A last, partial batch is left out."""

    def __init__(self, split: Split, batch_size: int, window: int, seed: int) -> None:
        self._split, self.batch_size, self._window, self._seed = split, batch_size, window, seed
        count = (len(split) - 1) // window
        self.per_epoch = count // batch_size
        _require_a_batch(self, split, batch_size * window + 1)
        self._shuffle = Shuffle(count, min(_BLOCK_WINDOWS, max(1, _BLOCK_TOKENS // window)), seed)

    def read(self, position: Position, start: int, stop: int) -> Columns:
        first = position.batch * self.batch_size
        rows = self._shuffle.rows(position.epoch, first + start, first + stop)
        offset = derive_seed(self._seed, "offset", position.epoch) % self._window
        return _windows(self._split, rows * self._window + offset, self._window)


def stream_lanes(split: Split, sizes: LaneSizes, window: int, end: int) -> Lanes:
    """Equal streams, read side by side. The last one goes on through the tokens that are left over."""
    streams = max(1, min(sizes.batch_size, len(split) // window))
    length = len(split) // streams
    scored = min(length, (sizes.max_batches or length) * window)

    def read(lane: int) -> Iterator[Columns]:
        rows = np.arange(lane * sizes.slice_size, min((lane + 1) * sizes.slice_size, streams))
        for at in range(0, scored, window):
            yield _scored_windows(split, rows * length + at, min(window, scored - at), end)
        if rows[-1] == streams - 1 and scored == length:
            for at in range(streams * length, len(split), window):
                yield _scored_windows(split, np.array([at]), min(window, len(split) - at), end)

    return Lanes(-(-streams // sizes.slice_size), read)


def window_lanes(split: Split, sizes: LaneSizes, window: int, end: int) -> Lanes:
    """Windows that do not overlap, and a short one for what is left."""
    whole, rest = divmod(len(split), window)
    count = sizes.limit(whole + bool(rest))
    full = min(count, whole)
    full_lanes = -(-full // sizes.slice_size)

    def read(lane: int) -> Iterator[Columns]:
        if lane < full_lanes:
            rows = np.arange(lane * sizes.slice_size, min((lane + 1) * sizes.slice_size, full))
            yield _scored_windows(split, rows * window, window, end)
        else:
            yield _scored_windows(split, np.array([whole * window]), rest, end)

    return Lanes(full_lanes + (count > whole), read)


def _windows(split: Split, starts: Array, window: int) -> Columns:
    tokens = split.take((starts[:, None] + np.arange(window + 1)) % len(split))["tokens"]  # (rows, window + 1)
    return {"inputs": tokens[:, :-1].astype(np.int64), "targets": tokens[:, 1:].astype(np.int64)}


def _scored_windows(split: Split, first_targets: Array, window: int, end: int) -> Columns:
    """The split's first token is predicted from an end token, as if a document came before it."""
    columns = _windows(split, first_targets - 1, window)
    columns["inputs"][first_targets == 0, 0] = end
    return columns


def _require_a_batch(batches: Batches, split: Split, needed: int) -> None:
    if batches.per_epoch < 1:
        raise SettingError(
            "data.train",
            f"has too little text: {len(split):,} tokens to train on, and one batch needs {needed:,}. "
            "Add text, or lower train.batch_size or task.window.",
        )
