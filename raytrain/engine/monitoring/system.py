"""Every so often the workers pool how busy their nodes are and how fast they work."""

import contextlib
import statistics
import time
from collections import Counter
from dataclasses import asdict, dataclass

import psutil
import torch

from raytrain.engine.distributed.group import Group

SECONDS_BETWEEN = 10.0
_SLOWER_BY = 1.5
_TIMES_IN_A_ROW = 3
# A worker that is slow at a negligible part of the step holds nobody up.
_SHARE_LOST = 0.1


@dataclass(frozen=True)
class Reading:
    node: str
    usage: dict[str, float]
    seconds: float
    slices: int


class SystemMonitor:
    def __init__(self, group: Group, node: str) -> None:
        self._group, self._node = group, node
        self._taken_at, self._ever_taken = time.monotonic(), False
        self._slow_for: Counter[int] = Counter()
        self._named: set[int] = set()
        psutil.cpu_percent()  # It measures from one call to the next.

    def is_due(self) -> bool:
        return not self._ever_taken or time.monotonic() - self._taken_at > SECONDS_BETWEEN

    def take(self) -> tuple[dict[str, float], list[str]]:
        """Metrics under MLflow's names for a node's use, and warnings. All ranks call it together."""
        own = Reading(self._node, _usage(self._group.device), *self._group.tracker.take_pace())
        readings = [Reading(**each) for each in self._group.all_gather_object(asdict(own))]
        elapsed = time.monotonic() - self._taken_at
        self._taken_at, self._ever_taken = self._taken_at + elapsed, True
        metrics = {f"system/{each.node}/{name}": value for each in readings for name, value in each.usage.items()}
        return metrics, self._warnings(readings, elapsed)

    def _warnings(self, readings: list[Reading], elapsed: float) -> list[str]:
        slow = slow_workers(readings, elapsed)
        self._slow_for = Counter({rank: self._slow_for[rank] + 1 for rank in slow})
        new = [rank for rank in slow if self._slow_for[rank] >= _TIMES_IN_A_ROW and rank not in self._named]
        self._named.update(new)
        return [
            f"Worker {rank} on {readings[rank].node} keeps taking {slow[rank]:.1f} times as long as the others, "
            "and they wait for it. See what else runs on that node, or replace it."
            for rank in new
        ]


def slow_workers(readings: list[Reading], elapsed: float) -> dict[int, float]:
    """How many times longer than the median of the others each slow worker takes for a slice."""
    paces = {rank: each.seconds / each.slices for rank, each in enumerate(readings) if each.slices and each.seconds}
    slow = {}
    for rank, pace in paces.items() if len(paces) > 1 else ():
        usual = statistics.median(other for peer, other in paces.items() if peer != rank)
        if pace > _SLOWER_BY * usual and (pace - usual) * readings[rank].slices > _SHARE_LOST * elapsed:
            slow[rank] = pace / usual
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
