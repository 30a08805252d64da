"""How a batch is cut into slices (micro-batches), which limits the workers that it can keep busy."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from raytrain.config.settings import Config
from raytrain.tracking.formatting import counted


@dataclass(frozen=True)
class Slices:
    """The size of a full batch, and of the slices that it is cut into."""

    batch_size: int
    size: int

    @classmethod
    def of(cls, config: Config, workers: int, recorded: int | None = None) -> "Slices":
        """Cuts the batch. The number of workers decides only if the slice size is neither set nor `recorded`."""
        batch_size = config.train.batch_size
        size = config.train.slice_size or recorded or math.ceil(batch_size / workers)
        return cls(batch_size, min(size, batch_size))

    @property
    def count(self) -> int:
        return math.ceil(self.batch_size / self.size)

    def __str__(self) -> str:
        return f"a batch of {self.batch_size} makes {counted(self.count, 'slice')} of {self.size}"

    def advice_for(self, devices: int) -> str:
        """Names the setting that would give work to more workers, up to that many."""
        finer = Slices(self.batch_size, math.ceil(self.batch_size / devices))
        if finer.count > self.count:
            return f"train.micro_batch_size={finer.size} has work for {finer.count} workers, and trains other weights."
        return f"train.batch_size={self.size * devices} has work for {devices} workers, in a new run."

    def warn_of_idle_workers(self, workers: int, warn: Callable[[str], None]) -> None:
        if workers > self.count:
            warn(f"{workers - self.count} of {workers} workers will be idle, as {self}. {self.advice_for(workers)}")


Slicing = Callable[[int], Slices]
"""Gives a run's slices, if it starts on that many workers."""
