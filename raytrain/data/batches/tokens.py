"""Batches of tokens: parallel streams for models that carry state, and shuffled windows for the rest."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist
from typing import Protocol

import numpy as np

from raytrain.config.section import SettingError
from raytrain.data.arrays import Array, Columns
from raytrain.data.batches.base import Batches, Lanes, LaneSizes, Position
from raytrain.data.batches.shuffle import Shuffle, derive_seed, uniform

IGNORE_INDEX = -100
"""The target of a token that the loss leaves out, as torch's cross-entropy expects it."""

# The shuffle's blocks and sections grow with the text, up to sizes that a cache of a few gigabytes serves well.
_BLOCKS = 1024
_MIN_BLOCK_TOKENS = 1 << 18
_MAX_BLOCK_TOKENS = 1 << 21
_SECTIONS = 64
_MAX_SECTION_TOKENS = 1 << 26


class TokenSequence(Protocol):
    """A sequence of tokens wraps around at its end. A `Split` is one, and so is one corpus of it."""

    def __len__(self) -> int: ...

    def spans(self, starts: Array, length: int) -> Columns:
        """The `length` tokens from each start: (len(starts), length)."""


@dataclass(frozen=True)
class ReversedTokens:
    """Reads a text in reverse, from its last token but one, so that each document still ends with an end token."""

    text: TokenSequence

    def __len__(self) -> int:
        return len(self.text)

    def spans(self, starts: Array, length: int) -> Columns:
        forwards = self.text.spans((len(self) - 1 - starts - length) % len(self), length)
        return {name: column[:, ::-1] for name, column in forwards.items()}


class ParallelStreams(Batches):
    """The text is cut into `batch_size` equal rows, and each batch is the next window of every row."""

    def __init__(self, text: TokenSequence, batch_size: int, window: int) -> None:
        self.text = text
        self.batch_size = batch_size
        self.window = window
        self.length = len(text) // batch_size
        self.per_epoch = (self.length - 1) // window
        require_a_batch(self, text, batch_size * (window + 1))

    def read(self, position: Position, start: int, stop: int) -> Columns:
        offset, window = self.offset_and_window(position)
        return windows(self.text, np.arange(start, stop) * self.length + offset, window)

    def offset_and_window(self, position: Position) -> tuple[int, int]:
        """The offset in each row at which a batch's window starts, and the window's length."""
        return position.batch * self.window, self.window


class VariableStreams(ParallelStreams):
    """The windows' lengths are random, as in Merity, Keskar and Socher (2018).

    An epoch has a fixed number of windows, which make about one pass.
    """

    def __init__(self, text: TokenSequence, batch_size: int, window: int, seed: int) -> None:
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

    def offset_and_window(self, position: Position) -> tuple[int, int]:
        start, stop = self._offsets(position.epoch)[position.batch : position.batch + 2]
        return int(start), int(stop - start)

    def rate_factor(self, position: Position) -> float:
        return self.offset_and_window(position)[1] / self.window

    def _draw_offsets(self, epoch: int) -> Array:
        draws = uniform(0, self.per_epoch, self._seed, "windows", epoch) * len(self._lengths)
        offsets: Array = np.cumsum(np.insert(self._lengths[draws.astype(np.int64)], 0, 0))
        return offsets


class WindowOrder:
    """Cuts a text into `count` windows, from a new offset in each epoch, and shuffles them."""

    def __init__(self, length: int, window: int, seed: int) -> None:
        self.count = max(0, length - 1) // window
        self._window = window
        self._seed = seed
        block = min(max(length // _BLOCKS, _MIN_BLOCK_TOKENS), _MAX_BLOCK_TOKENS)
        section_blocks = max(1, min(length // _SECTIONS, _MAX_SECTION_TOKENS) // block)
        self._shuffle = Shuffle(self.count, math.ceil(block / window), seed, section_blocks)

    def starts(self, epoch: int, start: int, stop: int) -> Array:
        """The first token of each of the epoch's windows `start` to `stop`."""
        offset = derive_seed(self._seed, "offset", epoch) % self._window
        starts: Array = self._shuffle.rows(epoch, start, stop) * self._window + offset
        return starts


class ShuffledWindows(Batches):
    """Each row of a batch is a window from anywhere in the text. An epoch's last, partial batch is left out."""

    def __init__(self, text: TokenSequence, batch_size: int, window: int, seed: int) -> None:
        self._text = text
        self.batch_size = batch_size
        self._window = window
        self._order = WindowOrder(len(text), window, seed)
        self.per_epoch = self._order.count // batch_size
        require_a_batch(self, text, batch_size * window + 1)

    def read(self, position: Position, start: int, stop: int) -> Columns:
        first = position.batch * self.batch_size
        return windows(self._text, self._order.starts(position.epoch, first + start, first + stop), self._window)


def stream_lanes(text: TokenSequence, sizes: LaneSizes, window: int, end: int) -> Lanes:
    """Evaluates on equal streams, read side by side. The last one goes on through the tokens that are left over."""
    streams = max(1, min(sizes.batch_size, len(text) // window))
    length = len(text) // streams
    scored = min(length, (sizes.max_batches or length) * window)

    def read(lane: int) -> Iterator[Columns]:
        rows = sizes.lane_rows(lane, streams)
        for offset in range(0, scored, window):
            yield _scored_windows(text, rows * length + offset, min(window, scored - offset), end)
        if rows[-1] == streams - 1 and scored == length:
            for offset in range(streams * length, len(text), window):
                yield _scored_windows(text, np.array([offset]), min(window, len(text) - offset), end)

    return Lanes(sizes.lane_count(streams), read)


def window_lanes(text: TokenSequence, sizes: LaneSizes, window: int, end: int) -> Lanes:
    """Evaluates on windows that do not overlap. The tokens that are left over make a short one, in its own lane."""
    whole, rest = divmod(len(text), window)
    count = sizes.limit(math.ceil(len(text) / window))
    full = min(count, whole)
    full_lanes = sizes.lane_count(full)

    def read(lane: int) -> Iterator[Columns]:
        if lane < full_lanes:
            yield _scored_windows(text, sizes.lane_rows(lane, full) * window, window, end)
        else:
            yield _scored_windows(text, np.array([whole * window]), rest, end)

    return Lanes(full_lanes + count - full, read)


def windows(text: TokenSequence, starts: Array, window: int) -> Columns:
    """The `inputs` from each start, and as `targets` the tokens that follow them. Both are (len(starts), window)."""
    columns = text.spans(starts % len(text), window + 1)
    tokens = columns["tokens"]
    targets = tokens[:, 1:].astype(np.int64)
    if "trained" in columns:
        targets[columns["trained"][:, 1:] == 0] = IGNORE_INDEX
    return {"inputs": tokens[:, :-1].astype(np.int64), "targets": targets}


def require_a_batch(batches: Batches, text: TokenSequence, needed: int) -> None:
    if batches.per_epoch < 1:
        raise SettingError(
            "data.train",
            f"has too little text: {len(text):,} tokens to train on, and one batch needs {needed:,}. "
            "Add text, or lower train.batch_size or task.window.",
        )


def _scored_windows(text: TokenSequence, first_targets: Array, window: int, end: int) -> Columns:
    """Windows by their first targets. The split's first token is predicted from the token `end`, as a document's is."""
    columns = windows(text, first_targets - 1, window)
    columns["inputs"][first_targets == 0, 0] = end
    return columns
