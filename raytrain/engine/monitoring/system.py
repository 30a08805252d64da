"""Measures how busy each worker's node is, and finds workers that hold the others up."""

import contextlib
import operator
import time
from dataclasses import dataclass

import psutil
import torch

from raytrain.engine.distributed.group import Group

_INTERVAL_SECONDS = 10.0
_SLOW_RATIO = 1.5
_SLOW_STREAK = 3
_MIN_SHARE_LOST = 0.1  # A worker that is slow at a negligible part of the step holds nobody up.


@dataclass(frozen=True)
class Reading:
    """Holds one worker's measurements: the use of its node, and the time that its own work took on some slices."""

    node: str
    usage: dict[str, float]
    seconds: float
    slices: int


@dataclass
class SystemMonitor:
    """Gathers a reading from every rank now and then, and warns once of each straggler."""

    group: Group
    node: str

    def __post_init__(self) -> None:
        self._measured_at = time.monotonic()
        self._has_measured = False
        self._slow_streaks: dict[int, int] = {}
        self._reported: set[int] = set()
        psutil.cpu_percent()  # It measures from one call to the next.

    def is_due(self) -> bool:
        return not self._has_measured or time.monotonic() - self._measured_at > _INTERVAL_SECONDS

    def measure(self) -> tuple[dict[str, float], list[str]]:
        """Returns on rank 0 the nodes' use, under MLflow's names, and any warnings. All ranks must call it."""
        own = Reading(self.node, _usage(self.group.device), *self.group.tracker.pop_timing())
        readings = self.group.reduce_object([own], operator.add)
        elapsed = time.monotonic() - self._measured_at
        self._measured_at += elapsed
        self._has_measured = True
        metrics = {
            f"system/{reading.node}/{name}": value for reading in readings for name, value in reading.usage.items()
        }
        return metrics, self._straggler_warnings(readings, elapsed)

    def _straggler_warnings(self, readings: list[Reading], elapsed: float) -> list[str]:
        slow = slow_workers(readings, elapsed)
        self._slow_streaks = {rank: self._slow_streaks.get(rank, 0) + 1 for rank in slow}
        new = [rank for rank in slow if self._slow_streaks[rank] >= _SLOW_STREAK and rank not in self._reported]
        self._reported.update(new)
        return [
            f"Worker {rank} on {readings[rank].node} keeps taking {slow[rank]:.1f} times as long as the others, "
            "and they wait for it. See what else runs on that node, or replace it."
            for rank in new
        ]


def slow_workers(readings: list[Reading], elapsed: float) -> dict[int, float]:
    """Returns for each slow rank how many times as long as the median of the others it takes for a slice."""
    per_slice = {
        rank: reading.seconds / reading.slices
        for rank, reading in enumerate(readings)
        if reading.slices and reading.seconds
    }
    if len(per_slice) < 2:
        return {}
    slow = {}
    ranked = sorted(per_slice, key=per_slice.__getitem__)
    middle = (len(ranked) - 2) // 2, (len(ranked) - 1) // 2  # Where the median of all but one lies.
    for place, rank in enumerate(ranked):
        seconds = per_slice[rank]
        usual = sum(per_slice[ranked[other if other < place else other + 1]] for other in middle) / 2
        lost = (seconds - usual) * readings[rank].slices
        if seconds > _SLOW_RATIO * usual and lost > _MIN_SHARE_LOST * elapsed:
            slow[rank] = seconds / usual
    return slow


def _usage(device: torch.device) -> dict[str, float]:
    memory = psutil.virtual_memory()
    usage = {
        "cpu_utilization_percentage": psutil.cpu_percent(),
        "system_memory_usage_megabytes": round(memory.used / 1e6, 1),
        "system_memory_usage_percentage": round(100 * memory.used / memory.total, 1),
    }
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        usage[f"gpu_{device.index}_memory_usage_megabytes"] = round((total - free) / 1e6, 1)
        usage[f"gpu_{device.index}_memory_usage_percentage"] = round(100 * (1 - free / total), 1)
        with contextlib.suppress(Exception):  # NVML has error classes of its own, and some containers lack it.
            usage[f"gpu_{device.index}_utilization_percentage"] = torch.cuda.utilization(device)
    return usage
