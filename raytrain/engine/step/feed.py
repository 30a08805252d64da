"""Reads this worker's slices of each step, ahead of need."""

import functools
import itertools
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raytrain.data.batches.base import Batches, Position
from raytrain.engine.distributed.group import Group
from raytrain.user_dataset.loading import Loader, Request

# Far enough ahead to hide the fetch of a shard, where batches are small.
_AHEAD_BATCHES, _AHEAD_BYTES = (2, 64), 1 << 24


@dataclass(frozen=True)
class Batch:
    position: Position
    epoch: float
    rows: int
    slices: int
    rate_factor: float
    own: dict[int, Any]
    """This worker's slices, by their index in the batch."""


class Prefetcher:
    def __init__(self, batches: Batches, loader: Loader, slice_size: int, per_step: int, group: Group) -> None:
        self.batches, self.per_step = batches, per_step
        self.waited = 0.0
        """Seconds that steps have waited for their data."""
        self._loader, self._slice_size, self._group = loader, slice_size, group
        self._stream: Generator[Batch, None, None] | None = None

    def take(self, position: Position) -> list[Batch]:
        """The batches of the step that starts at `position`: one for each repeat. Steps must come in order."""
        is_first, start = self._stream is None, time.perf_counter()
        self._stream = self._stream or self._loaded(position)
        with self._group.tracker.reading():
            batches = list(itertools.islice(self._stream, self.per_step))
        self.waited += 0 if is_first else time.perf_counter() - start
        return batches

    def close(self) -> None:
        if self._stream:
            self._stream.close()

    def _loaded(self, start: Position) -> Generator[Batch, None, None]:
        reader = ThreadPoolExecutor(1, "raytrain-read")
        # A loader with processes of its own runs through its copy of the batches ahead of this one.
        batches, requested = itertools.tee(self._read_ahead(start, reader))
        loaded = self._loader.load(
            Request(rows, batch.position, index * self._slice_size)
            for batch in requested
            for index, rows in batch.own.items()
        )
        has_work = self._group.rank * self._slice_size < self.batches.size(Position(0, 0))
        try:
            for batch in batches if has_work else self._read_ahead(start, reader):
                yield replace(batch, own={index: next(loaded) for index in batch.own})
        finally:
            loaded.close()
            reader.shutdown(cancel_futures=True)

    def _read_ahead(self, start: Position, reader: ThreadPoolExecutor) -> Iterator[Batch]:
        reads = (reader.submit(self._read, self.batches.after(start, count)) for count in itertools.count())
        ahead = deque([next(reads)])
        while True:
            batch = ahead.popleft().result()
            size = sum(column.nbytes for rows in batch.own.values() for column in rows.values())
            depth = self.per_step + min(max(_AHEAD_BYTES // max(1, size), _AHEAD_BATCHES[0]), _AHEAD_BATCHES[1])
            ahead.extend(itertools.islice(reads, max(0, depth - len(ahead))))
            yield batch

    def _read(self, position: Position) -> Batch:
        rows = self.batches.size(position)
        starts = range(0, rows, self._slice_size)
        own = {
            index: self.batches.read(position, start, min(start + self._slice_size, rows))
            for index, start in enumerate(starts)
            if self._group.owns(index)
        }
        epoch = position.epoch + position.batch / self.batches.per_epoch
        return Batch(position, epoch, rows, len(starts), self.batches.rate_factor(position), own)


def on_device(rows: Any, device: torch.device) -> Any:
    """Copies, so that a task may change them in place."""
    if isinstance(rows, np.ndarray) and rows.dtype.kind in "biuf":
        return _sent(torch.tensor(rows), device) if device.type == "cuda" else torch.tensor(rows)
    if isinstance(rows, Tensor):
        can_pin = device.type == "cuda" and rows.is_cpu and rows.layout == torch.strided
        return _sent(rows, device) if can_pin else rows.to(device, copy=True)
    if callable(getattr(rows, "to", None)):  # Such as a tokenizer's batch, or a graph's.
        return rows.to(device)
    if isinstance(rows, Mapping):
        return {key: on_device(item, device) for key, item in rows.items()}
    if isinstance(rows, tuple | list):
        items = [on_device(item, device) for item in rows]
        return type(rows)(*items) if hasattr(rows, "_fields") else type(rows)(items)
    return rows


def _sent(rows: Tensor, device: torch.device) -> Tensor:
    """The host runs ahead of the GPU, so on a stream of its own this copy overlaps the slice before."""
    computing, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        sent = rows.contiguous().pin_memory().to(device, non_blocking=True)
    computing.wait_stream(copying)
    sent.record_stream(computing)
    return sent


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
