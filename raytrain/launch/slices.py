"""How a batch is cut, which limits the workers that it can keep busy."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from raytrain.config.settings import Config
from raytrain.tracking.formatting import counted


@dataclass(frozen=True)
class Slices:
    """The slices of a full batch."""

    batch_size: int
    size: int

    @classmethod
    def of(cls, config: Config, workers: int, recorded: int | None = None) -> "Slices":
        """The number of workers decides only for a run that has neither set nor recorded its slice size."""
        batch_size = config.train.batch_size
        size = config.train.micro_batch_size or recorded or math.ceil(batch_size / workers)
        return cls(batch_size, min(size, batch_size))

    @property
    def count(self) -> int:
        return math.ceil(self.batch_size / self.size)

    def __str__(self) -> str:
        return f"a batch of {self.batch_size} makes {counted(self.count, 'slice')} of {self.size}"

    def how_to_use(self, devices: int) -> str:
        """The setting that would give work to more workers, up to that many."""
        finer = Slices(self.batch_size, math.ceil(self.batch_size / devices))
        if finer.count > self.count:
            return f"train.micro_batch_size={finer.size} has work for {finer.count} workers, and trains other weights."
        return f"train.batch_size={self.size * devices} has work for {devices} workers, in a new run."


Slicing = Callable[[int], Slices]
"""A run's slices, if it starts on that many workers."""


def idle_workers(slices: Slices, workers: int) -> str | None:
    if workers <= slices.count:
        return None
    return f"{workers - slices.count} of {workers} workers will be idle, as {slices}. {slices.how_to_use(workers)}"


def idle_devices(idle: int, total: int, device: str) -> str:
    return f"{idle} of {counted(total, device)} {'stays' if idle == 1 else 'stay'} idle."


def gpus_turned_off(gpus: int) -> str:
    return f"{idle_devices(gpus, gpus, 'GPU')} cluster.gpus_per_worker=1 would train there."
