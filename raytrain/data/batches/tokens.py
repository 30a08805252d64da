"""Token streams as batches: side by side for models that carry state, and as shuffled windows for the rest."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist
from typing import Protocol

import numpy as np

from raytrain.config.section import SettingError
from raytrain.data.batches.base import Batches, Lanes, LaneSizes, Position
from raytrain.data.batches.shuffle import Shuffle, derive_seed, uniform
from raytrain.data.prepared.shards import Array, Columns

UNTRAINED = -100
"""The target of a token that the loss leaves out, as torch's cross-entropy expects it."""

# Blocks and runs grow with the text, up to sizes that a cache of a few gigabytes serves well.
_BLOCK_TOKENS, _BLOCKS = (1 << 18, 1 << 21), 1024
_LONGEST_RUN, _FEWEST_RUNS = 1 << 26, 64


class Text(Protocol):
    def __len__(self) -> int: ...

    def stretches(self, starts: Array, length: int) -> Columns:
        """(rows, length) from each start. The text is a ring."""


@dataclass(frozen=True)
class Backwards:
    text: Text

    def __len__(self) -> int:
        return len(self.text)

    def stretches(self, starts: Array, length: int) -> Columns:
        """It begins with the last token but one, so that each document still ends with an end token."""
        forwards = self.text.stretches((len(self) - 1 - starts - length) % len(self), length)
        return {name: column[:, ::-1] for name, column in forwards.items()}


class ParallelStreams(Batches):
    """The text is cut into `batch_size` equal rows, and each batch is the next window of every row."""

    def __init__(self, text: Text, batch_size: int, window: int) -> None:
        self.text, self.batch_size, self.window = text, batch_size, window
        self.length = len(text) // batch_size
        self.per_epoch = (self.length - 1) // window
        require_a_batch(self, text, batch_size * (window + 1))

    def read(self, position: Position, start: int, stop: int) -> Columns:
        offset, window = self.place(position)
        return windows(self.text, np.arange(start, stop) * self.length + offset, window)

    def place(self, position: Position) -> tuple[int, int]:
        """Where in its row a batch's window starts, and its length."""
        return position.batch * self.window, self.window


class VariableStreams(ParallelStreams):
    """Windows drawn as by Merity, Keskar and Socher (2018). An epoch has a fixed number: about one pass."""

    def __init__(self, text: Text, batch_size: int, window: int, seed: int) -> None:
        super().__init__(text, batch_size, window)
        self._seed = seed
        self._offsets = functools.lru_cache(2)(self._draw_offsets)
        # The lengths at evenly spaced quantiles: 19 in 20 are drawn around the window, and the rest around half of it.
        normals = [
            NormalDist(centre, 5).inv_cdf((index + 0.5) / count)
            for centre, count in ((window, 3800), (window / 2, 200))
            for index in range(count)
        ]
        self._lengths = np.clip(np.array(normals).astype(np.int64), min(5, window), window + 10)
        self.per_epoch = max(1, (self.length - 1) * len(self._lengths) // int(self._lengths.sum()))

    def place(self, position: Position) -> tuple[int, int]:
        start, stop = self._offsets(position.epoch)[position.batch : position.batch + 2]
        return int(start), int(stop - start)

    def rate_factor(self, position: Position) -> float:
        return self.place(position)[1] / self.window

    def _draw_offsets(self, epoch: int) -> Array:
        draws = uniform(0, self.per_epoch, self._seed, "windows", epoch) * len(self._lengths)
        offsets: Array = np.cumsum(np.insert(self._lengths[draws.astype(np.int64)], 0, 0))
        return offsets


class WindowOrder:
    """A text as a ring, cut into windows from a new point on each pass."""

    def __init__(self, length: int, window: int, seed: int) -> None:
        self.count, self._window, self._seed = max(0, length - 1) // window, window, seed
        block = min(max(length // _BLOCKS, _BLOCK_TOKENS[0]), _BLOCK_TOKENS[1])
        run_blocks = max(1, min(length // _FEWEST_RUNS, _LONGEST_RUN) // block)
        self._shuffle = Shuffle(self.count, -(-block // window), seed, run_blocks)

    def starts(self, epoch: int, start: int, stop: int) -> Array:
        offset = derive_seed(self._seed, "offset", epoch) % self._window
        result: Array = self._shuffle.rows(epoch, start, stop) * self._window + offset
        return result


class ShuffledWindows(Batches):
    """A last, partial batch is left out."""

    def __init__(self, text: Text, batch_size: int, window: int, seed: int) -> None:
        self._text, self.batch_size, self._window = text, batch_size, window
        self._order = WindowOrder(len(text), window, seed)
        self.per_epoch = self._order.count // batch_size
        require_a_batch(self, text, batch_size * window + 1)

    def read(self, position: Position, start: int, stop: int) -> Columns:
        first = position.batch * self.batch_size
        return windows(self._text, self._order.starts(position.epoch, first + start, first + stop), self._window)


def stream_lanes(text: Text, sizes: LaneSizes, window: int, end: int) -> Lanes:
    """Equal streams, read side by side. The last one goes on through the tokens that are left over."""
    streams = max(1, min(sizes.batch_size, len(text) // window))
    length = len(text) // streams
    scored = min(length, (sizes.max_batches or length) * window)

    def read(lane: int) -> Iterator[Columns]:
        rows = np.arange(lane * sizes.slice_size, min((lane + 1) * sizes.slice_size, streams))
        for at in range(0, scored, window):
            yield _scored_windows(text, rows * length + at, min(window, scored - at), end)
        if rows[-1] == streams - 1 and scored == length:
            for at in range(streams * length, len(text), window):
                yield _scored_windows(text, np.array([at]), min(window, len(text) - at), end)

    return Lanes(-(-streams // sizes.slice_size), read)


def window_lanes(text: Text, sizes: LaneSizes, window: int, end: int) -> Lanes:
    """Windows that do not overlap, and a short one for what is left."""
    whole, rest = divmod(len(text), window)
    count = sizes.limit(whole + bool(rest))
    full = min(count, whole)
    full_lanes = -(-full // sizes.slice_size)

    def read(lane: int) -> Iterator[Columns]:
        if lane < full_lanes:
            rows = np.arange(lane * sizes.slice_size, min((lane + 1) * sizes.slice_size, full))
            yield _scored_windows(text, rows * window, window, end)
        else:
            yield _scored_windows(text, np.array([whole * window]), rest, end)

    return Lanes(full_lanes + (count > whole), read)


def windows(text: Text, starts: Array, window: int) -> Columns:
    return shifted(text.stretches(starts % len(text), window + 1))


def shifted(stretches: Columns) -> Columns:
    tokens = stretches["tokens"]  # (rows, window + 1)
    targets = tokens[:, 1:].astype(np.int64)
    if "trained" in stretches:
        targets[stretches["trained"][:, 1:] == 0] = UNTRAINED
    return {"inputs": tokens[:, :-1].astype(np.int64), "targets": targets}


def require_a_batch(batches: Batches, text: Text, needed: int) -> None:
    if batches.per_epoch < 1:
        raise SettingError(
            "data.train",
            f"has too little text: {len(text):,} tokens to train on, and one batch needs {needed:,}. "
            "Add text, or lower train.batch_size or task.window.",
        )


def _scored_windows(text: Text, first_targets: Array, window: int, end: int) -> Columns:
    """The split's first token is predicted from an end token, as if a document came before it."""
    columns = windows(text, first_targets - 1, window)
    columns["inputs"][first_targets == 0, 0] = end
    return columns
