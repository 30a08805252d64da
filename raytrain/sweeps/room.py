"""Decides how many trials train at once, and with which workers, on this machine or on a cluster."""

import contextlib
import math
import os
from dataclasses import dataclass
from typing import Any

from raytrain.config.cluster import ClusterSettings, workers_per_gpu
from raytrain.config.settings import Config
from raytrain.launch.machine import cores, usable_gpus
from raytrain.launch.on_ray.connection import Connection, cluster_address, joined_address, quietly
from raytrain.launch.on_ray.internals import machine_memory
from raytrain.launch.on_ray.nodes import WorkerResources, node_resources

DRIVER_BYTES = 1 << 30
"""About what one trial's driver takes, with Ray Train's controller."""


@dataclass(frozen=True)
class Room:
    """The workers that all trials together can have now."""

    cluster: ClusterSettings
    capacity: int
    address: str | None
    """The cluster's, or None if each trial trains on this machine by itself."""
    gpus: list[str]
    """For each of this machine's places for a worker, its GPU."""

    @classmethod
    def find(cls, config: Config) -> "Room":
        cluster = config.cluster
        if cluster.launcher == "ray" and cluster_address():
            return cls._on_cluster(cluster)
        count = usable_gpus() if cluster.gpus_per_worker != 0 else 0
        if not count:
            return cls(cluster, int(cores() / max(1, cluster.cpus_per_worker)), None, [])
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",")[:count] if visible else list(map(str, range(count)))
        places = [name for name in names for _ in range(workers_per_gpu(cluster.gpus_per_worker or 1))]
        return cls(cluster, len(places), None, places)

    @classmethod
    def _on_cluster(cls, cluster: ClusterSettings) -> "Room":
        with quietly(), contextlib.ExitStack() as cleanup:
            Connection(cleanup).connect()
            nodes = node_resources().values()
            address = joined_address()
        resources = WorkerResources.of(cluster, has_gpus=any(node.get("GPU") for node in nodes))
        return cls(cluster, resources.capacity_of(nodes), address, [])

    def slots(self, asked: int | None, trials: int) -> int:
        """Counts the trials that train at once. More than were asked for never do, nor two on one place of a GPU."""
        fitting = max(1, self.capacity // self._fewest_workers)
        if asked is None:
            asked = max(1, min(fitting, machine_memory() // DRIVER_BYTES - 1))
        return min(asked, trials, fitting if self.gpus else trials)

    def cluster_settings(self, slots: int, may_grow: bool) -> dict[str, Any]:
        """Returns a trial's share of the workers, or else the fewest. One worker on this machine needs no Ray."""
        if self.cluster.launcher != "ray":
            return {}
        fewest = self._fewest_workers
        share = min(self.cluster.max_workers, max(fewest, self.capacity // slots)) if may_grow else fewest
        is_alone = share == 1 and not self.address and not self.cluster.resources
        return {"workers": share if share == fewest else [fewest, share], "launcher": "local" if is_alone else "ray"}

    def variables(self, slot: int, slots: int) -> dict[str, str]:
        """Returns what sends the trial in that slot to the cluster, or keeps it to its own GPUs."""
        variables = {"RAY_ADDRESS": self.address or "local"}
        if self.gpus:
            share = len(self.gpus) // slots
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(dict.fromkeys(self.gpus[slot * share : (slot + 1) * share]))
        return variables

    @property
    def _fewest_workers(self) -> int:
        return self.cluster.min_workers if self.cluster.launcher == "ray" else 1


def slice_size(config: Config, devices: int) -> int | str:
    """Returns the slices that this config would have if it had all the devices to itself."""
    cluster = config.cluster
    workers = devices if cluster.workers == "auto" else cluster.max_workers
    if cluster.launcher != "ray":
        workers = 1
    return config.train.micro_batch_size or math.ceil(config.train.batch_size / workers)
