"""Reads this rank's slices of each batch ahead of the step."""

import contextlib
import itertools
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from raytrain.data.batches.base import Batches, Position
from raytrain.engine.distributed.group import Group
from raytrain.engine.progress import Progress
from raytrain.user_dataset.loading import Loader, Request

# Where batches are small, this reads far enough ahead to hide the fetch of a shard.
_PREFETCH_BYTES = 1 << 24
_MIN_PREFETCH = 2
_MAX_PREFETCH = 64


@dataclass(frozen=True)
class Batch:
    """Describes one global batch, and holds the slices of it that this rank trains on."""

    position: Position
    epoch: float
    """Epochs done, with the fraction."""
    rows: int
    slice_count: int
    lr_factor: float
    slices: dict[int, Any]
    """This rank's slices in host memory, by their index in the batch."""


@dataclass
class Feed(ABC):
    """Gives the loop each step's batches, and moves the run's position past them."""

    batches: Batches
    loader: Loader
    slice_size: int
    own: range
    """The indices of this rank's slices."""
    per_step: int
    group: Group
    never_idle: bool
    """Whether to read slice 0 of a batch that has no slice for this rank. A sharded model runs on all ranks."""

    def __post_init__(self) -> None:
        self.seconds_waited = 0.0
        """How long the steps after the first have waited for their data."""
        self.messages: list[tuple[str, str]] = []
        """The kind and the text of each. They wait here until the loop reports them."""

    @abstractmethod
    def take(self, position: Position) -> list[Batch]:
        """Returns the batches of the step that starts at `position`, one for each repeat. Steps must come in order."""

    def advance(self, progress: Progress) -> None:
        progress.epoch, progress.batch = self.batches.after(progress.position, self.per_step)

    @abstractmethod
    def close(self) -> None: ...


class Prefetcher(Feed):
    """Reads batches in a background thread, from the first position that it is asked for."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._reader = ThreadPoolExecutor(1, "raytrain-read")
        self._stream: Generator[Batch, None, None] | None = None

    def take(self, position: Position) -> list[Batch]:
        is_first = self._stream is None
        start = time.perf_counter()
        self._stream = self._stream or self._open(position)
        with self.group.tracker.timed_work():
            batches = list(itertools.islice(self._stream, self.per_step))
        if not is_first:
            self.seconds_waited += time.perf_counter() - start
        return batches

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        self._reader.shutdown(cancel_futures=True)

    def _open(self, start: Position) -> Generator[Batch, None, None]:
        batches = self._read_ahead(start)
        has_slices = bool(self.own) and self.own.start * self.slice_size < self.batches.size(Position(0, 0))
        loads = self.loader.loads_samples and (has_slices or self.never_idle)
        return self._load_samples(batches) if loads else batches

    def _read_ahead(self, start: Position) -> Generator[Batch, None, None]:
        reads = (self._reader.submit(self._read, self.batches.after(start, count)) for count in itertools.count())
        pending = deque([next(reads)])
        while True:
            batch = pending.popleft().result()
            size = sum(column.nbytes for rows in batch.slices.values() for column in rows.values())
            depth = min(max(_PREFETCH_BYTES // max(1, size), _MIN_PREFETCH), _MAX_PREFETCH)
            missing = self.per_step + depth - len(pending)
            if missing > depth // 4:  # Several reads in a row cost the step less than waking the reader for each.
                pending.extend(itertools.islice(reads, missing))
            yield batch

    def _read(self, position: Position) -> Batch:
        rows = self.batches.size(position)
        starts = range(0, rows, self.slice_size)
        own = [index for index in self.own if index < len(starts)] or ([0] if self.never_idle else [])
        slices = {
            index: self.batches.read(position, starts[index], min(starts[index] + self.slice_size, rows))
            for index in own
        }
        epoch = position.epoch + position.batch / self.batches.per_epoch
        return Batch(position, epoch, rows, len(starts), self.batches.rate_factor(position), slices)

    def _load_samples(self, batches: Iterator[Batch]) -> Generator[Batch, None, None]:
        """Replaces each slice's rows of the index with the samples."""
        # A loader with processes of its own runs through its copy of the batches ahead of this one.
        batches, ahead = itertools.tee(batches)
        requests = (
            Request(rows, batch.position, index * self.slice_size)
            for batch in ahead
            for index, rows in batch.slices.items()
        )
        with contextlib.closing(self.loader.load(requests)) as samples:
            for batch in batches:
                yield replace(batch, slices={index: next(samples) for index in batch.slices})
