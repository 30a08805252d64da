"""Decides how many workers a run takes on given nodes, and explains why, and which setting would use the rest."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from raytrain.config.cluster import MAX_WORKERS, ClusterSettings, workers_per_gpu
from raytrain.errors import InputError
from raytrain.launch.machine import cores, gpus_turned_off, idle_devices, usable_gpus
from raytrain.launch.on_ray.nodes import TYPE_PREFIX, Resources, WorkerResources
from raytrain.launch.slices import Slices, Slicing
from raytrain.tracking.formatting import counted


@dataclass(frozen=True)
class Allocation:
    """A run's workers and slices, fitted to the nodes that there are now."""

    requested: WorkerResources
    slicing: Slicing
    nodes: Collection[Resources]
    where: str
    """What messages call the nodes."""

    @classmethod
    def on_cluster(cls, cluster: ClusterSettings, slicing: Slicing, nodes: Collection[Resources]) -> "Allocation":
        requested = WorkerResources.of(cluster, has_gpus=any(node.get("GPU") for node in nodes))
        return cls(requested, slicing, nodes, "the cluster")

    @classmethod
    def on_this_machine(cls, cluster: ClusterSettings, slicing: Slicing) -> "Allocation":
        gpus = usable_gpus()
        requested = WorkerResources.of(cluster, has_gpus=gpus > 0)
        # Cores limit only `auto` on CPUs. Workers that were asked for by number, or that have GPUs, share them.
        cpus = cluster.max_workers * cluster.cpus_per_worker
        if cluster.workers == "auto" and not requested.gpus:
            cpus = cores()
        # Whether the machine has the other resources is known once Ray has started.
        plenty = dict.fromkeys(requested.bundle, float(MAX_WORKERS) * max(1, *requested.bundle.values()))
        allocation = cls(requested, slicing, [{**plenty, "CPU": cpus, "GPU": gpus}], "this machine")
        allocation.require_fractions_to_fit(may_grow=False)
        return allocation

    @property
    def capacity(self) -> int:
        """How many workers the nodes can take."""
        return self.requested.capacity_of(self.nodes)

    @property
    def slices(self) -> Slices:
        cluster = self.requested.cluster
        return self.slicing(max(1, self.capacity) if cluster.workers == "auto" else cluster.max_workers)

    @property
    def resources(self) -> WorkerResources:
        """What to ask Ray for, given that a worker without a slice has nothing to do."""
        return self.requested.at_most(self.slices.count)

    @property
    def workers(self) -> int:
        return max(self.resources.min_workers, min(self.resources.max_workers, self.capacity))

    def total(self, resource: str) -> int:
        return int(sum(node.get(resource, 0) for node in self.nodes))

    def require_fractions_to_fit(self, may_grow: bool) -> None:
        """Refuses fractions of GPUs that fit only in sum. Ray adds up a node's GPUs, and so would wait for ever."""
        fraction = self.requested.gpus
        workers = self.resources.min_workers
        gpus = self.total("GPU")
        if not fraction or gpus * workers_per_gpu(fraction) >= workers:
            return
        # An autoscaler adds a node unless the sums of those that it has seem to be enough.
        pools = [node.get("GPU", 0) for node in self.nodes] if may_grow else [gpus]
        if sum(int(pool / fraction + 1e-6) for pool in pools) >= workers:
            fitting = math.floor(100 / math.ceil(workers / gpus)) / 100
            raise InputError(
                f"There is no room for {self.requested.describe(workers)}: a worker cannot span two GPUs, so the "
                f"{counted(gpus, 'GPU')} of {self.where} can take {gpus * workers_per_gpu(fraction)}. "
                f"Lower cluster.workers, or set cluster.gpus_per_worker={fitting:g}."
            )

    def explanation(self, gpus_in_use: float = 0) -> str | None:
        """Says why this many workers start and what stays idle, unless the number was given and leaves no GPU idle."""
        cluster = self.requested.cluster
        gpus = self.total("GPU")
        sentences = []
        if cluster.workers == "auto" or (self.requested.gpus and self.resources.max_workers < cluster.max_workers):
            sentences.append(f"Using {counted(self.workers, 'worker')}, {self._reason()}.")
        if self.requested.gpus:
            sentences += self._idle(math.ceil(self.workers / workers_per_gpu(self.requested.gpus)), gpus_in_use)
        else:
            if cluster.workers == "auto":
                sentences += self._idle(math.ceil(self.workers * cluster.cpus_per_worker))
            if gpus:
                sentences.append(gpus_turned_off(gpus))
        return " ".join(sentences) or None

    @property
    def _device(self) -> str:
        return "GPU" if self.requested.gpus else "CPU"

    def _reason(self) -> str:
        devices = self.total(self._device)
        if self.workers == self.slices.count and (self.workers != devices or self.requested.cluster.workers != "auto"):
            return f"one for each slice: {self.slices}"
        if self.workers == devices:
            return f"one for each {self._device} of {self.where}"
        return f"as many as {self.where} has room for"

    def _idle(self, used: int, held_by_others: float = 0) -> list[str]:
        devices = self.total(self._device)
        idle = devices - math.ceil(held_by_others) - used
        if held_by_others and idle < 0:
            return [f"Other jobs hold {held_by_others:g} of the {counted(devices, 'GPU')}, so it may start with fewer."]
        if idle <= 0:
            return []
        return [idle_devices(idle, devices, self._device), *self._advice_to_use_more()]

    def _advice_to_use_more(self) -> list[str]:
        advice = []
        capacity = self.capacity
        if self.workers < capacity:
            slices = self.slicing(capacity)
            if self.workers < slices.count:
                advice.append(f"cluster.workers=auto would take {min(slices.count, capacity)}.")
            if slices.count < capacity:
                advice.append(slices.advice_for(capacity))
                if self.workers == slices.count and self.requested.max_workers < capacity:
                    advice.append("cluster.workers=auto would then take them.")
        for name in self.requested.bundle:
            if name != self._device and self.requested.capacity_of(self.nodes, ignoring=name) > capacity:
                advice.append(_advice_on_shortage(name))
        return advice


def _advice_on_shortage(resource: str) -> str:
    if resource == "CPU":
        return "Some GPUs' nodes have no CPU left: lower cluster.cpus_per_worker."
    if resource.startswith(TYPE_PREFIX):
        return "Some GPUs are of another type: unset cluster.accelerator_type."
    return f"Some nodes lack {resource}: lower it in cluster.resources, or remove it."
