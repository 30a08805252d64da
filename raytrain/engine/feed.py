"""Reads this worker's slices of each step, one step ahead."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from raytrain.data.batches import Batches, Position
from raytrain.data.shards import Columns
from raytrain.engine.group import Group


@dataclass(frozen=True)
class Batch:
    position: Position
    epoch: float
    rows: int
    slices: int
    own: dict[int, Columns]
    """This worker's slices, by their index in the batch."""


class Feed:
    def __init__(self, batches: Batches, slice_size: int, per_step: int, group: Group) -> None:
        self.batches, self.per_step = batches, per_step
        self._slice_size, self._group = slice_size, group
        self._reader = ThreadPoolExecutor(1, "raytrain-read")
        self._ahead: dict[Position, Future[list[Batch]]] = {}

    def take(self, position: Position) -> list[Batch]:
        """The batches of the step that starts at `position`: one for each repeat."""
        current = self._ahead.get(position) or self._reader.submit(self._read_step, position)
        following = self.batches.after(position, self.per_step)
        self._ahead = {following: self._reader.submit(self._read_step, following)}
        with self._group.pulse.reading():
            return current.result()

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    def _read_step(self, position: Position) -> list[Batch]:
        return [self._read(self.batches.after(position, repeat)) for repeat in range(self.per_step)]

    def _read(self, position: Position) -> Batch:
        rows = self.batches.size(position)
        starts = range(0, rows, self._slice_size)
        own = {
            index: self.batches.read(position, start, min(start + self._slice_size, rows))
            for index, start in enumerate(starts)
            if self._group.owns(index)
        }
        return Batch(position, position.epoch + position.batch / self.batches.per_epoch, rows, len(starts), own)


def on_device(columns: Columns, device: torch.device) -> dict[str, Tensor]:
    """Copies, so that a task may change them in place."""
    return {name: torch.tensor(column, device=device) for name, column in columns.items()}
