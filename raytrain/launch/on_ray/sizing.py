"""How many workers a run takes on a cluster, and the words that say why, and what would use the rest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from raytrain.config.cluster import MAX_WORKERS, ClusterSettings, sharers
from raytrain.errors import InputError
from raytrain.launch.machine import cores, usable_gpus
from raytrain.launch.on_ray.nodes import TYPE_PREFIX, Resources, WorkerResources
from raytrain.launch.slices import Slices, Slicing, gpus_turned_off, idle_devices
from raytrain.tracking.formatting import counted


@dataclass(frozen=True)
class Sizing:
    """A run's workers and slices, fitted to the nodes that there are now."""

    asked: WorkerResources
    slicing: Slicing
    nodes: Sequence[Resources]
    place: str = "the cluster"

    @classmethod
    def of(cls, cluster: ClusterSettings, slicing: Slicing, nodes: Sequence[Resources]) -> "Sizing":
        return cls(WorkerResources.of(cluster, has_gpus=any(node.get("GPU") for node in nodes)), slicing, nodes)

    @property
    def capacity(self) -> int:
        return self.asked.fit_on(self.nodes)

    @property
    def slices(self) -> Slices:
        cluster = self.asked.cluster
        return self.slicing(max(1, self.capacity) if cluster.workers == "auto" else cluster.max_workers)

    @property
    def needs(self) -> WorkerResources:
        return self.asked.at_most(self.slices.count)

    @property
    def workers(self) -> int:
        return max(self.needs.fewest, min(self.needs.most, self.capacity))

    def require_fractions_to_fit(self, may_grow: bool) -> None:
        """Ray adds up a node's GPUs, and so would wait for ever for room that it takes to be there."""
        share, fewest = self.asked.gpus, self.needs.fewest
        if not share or self.total("GPU") * sharers(share) >= fewest:
            return
        # An autoscaler adds a node unless the sums of those that it has seem to be enough.
        pools = [node.get("GPU", 0) for node in self.nodes] if may_grow else [self.total("GPU")]
        if sum(int(pool / share + 1e-6) for pool in pools) >= fewest:
            gpus = self.total("GPU")
            fitting = math.floor(100 / math.ceil(fewest / gpus)) / 100
            raise InputError(
                f"There is no room for {self.asked.workers(fewest)}: a worker cannot span two GPUs, so the "
                f"{counted(gpus, 'GPU')} of {self.place} can take {gpus * sharers(share)}. Lower cluster.workers, "
                f"or set cluster.gpus_per_worker={fitting:g}."
            )

    def explanation(self, taken: float = 0) -> str | None:
        """Nothing, if a number of workers was asked for and leaves no GPU idle. Other jobs have `taken` GPUs."""
        cluster, gpus = self.asked.cluster, self.total("GPU")
        sentences = []
        if cluster.workers == "auto" or (self.asked.gpus and self.needs.most < cluster.max_workers):
            sentences.append(f"Using {counted(self.workers, 'worker')}, {self._reason()}.")
        if self.asked.gpus or cluster.workers == "auto":
            sentences += self._idle(taken if self.asked.gpus else 0)
        if gpus and not self.asked.gpus:
            sentences.append(gpus_turned_off(gpus))
        return " ".join(sentences) or None

    @property
    def _device(self) -> str:
        return "GPU" if self.asked.gpus else "CPU"

    def total(self, name: str) -> int:
        return int(sum(node.get(name, 0) for node in self.nodes))

    def _reason(self) -> str:
        devices = self.total(self._device)
        if self.workers == self.slices.count and (self.workers != devices or self.asked.cluster.workers != "auto"):
            return f"one for each slice: {self.slices}"
        if self.workers == devices:
            return f"one for each {self._device} of {self.place}"
        return f"as many as {self.place} has room for"

    def _idle(self, taken: float) -> list[str]:
        cluster, devices = self.asked.cluster, self.total(self._device)
        if self.asked.gpus:
            used = math.ceil(self.workers / sharers(self.asked.gpus))
        else:
            used = math.ceil(self.workers * cluster.cpus_per_worker)
        idle = devices - math.ceil(taken) - used
        if taken and idle < 0:
            return [f"Other jobs hold {taken:g} of the {counted(devices, 'GPU')}, so it may start with fewer."]
        if idle <= 0:
            return []
        return [idle_devices(idle, devices, self._device), *self._ways_to_use_more()]

    def _ways_to_use_more(self) -> list[str]:
        ways, capacity = [], self.capacity
        if self.workers < capacity:
            slices = self.slicing(capacity)
            if self.workers < slices.count:
                ways.append(f"cluster.workers=auto would take {min(slices.count, capacity)}.")
            if slices.count < capacity:
                ways.append(slices.how_to_use(capacity))
                if self.workers == slices.count and self.asked.most < capacity:
                    ways.append("cluster.workers=auto would then take them.")
        for name in self.asked.bundle:
            if name != self._device and self.asked.fit_on(self.nodes, ignoring=name) > capacity:
                ways.append(_way_around(name))
        return ways


def on_this_machine(cluster: ClusterSettings, slicing: Slicing) -> Sizing:
    """Cores limit only `auto` on CPUs. Workers that were asked for by number, or that have GPUs, share them."""
    gpus = usable_gpus()
    needs = WorkerResources.of(cluster, has_gpus=gpus > 0)
    cpus = cluster.max_workers * cluster.cpus_per_worker
    if cluster.workers == "auto" and not needs.gpus:
        cpus = cores()
    # Whether the machine has the rest is known once Ray has started.
    rest = dict.fromkeys(needs.bundle, float(MAX_WORKERS) * max(1, *needs.bundle.values()))
    sizing = Sizing(needs, slicing, [{**rest, "CPU": cpus, "GPU": gpus}], "this machine")
    sizing.require_fractions_to_fit(may_grow=False)
    return sizing


def _way_around(resource: str) -> str:
    if resource == "CPU":
        return "Some GPUs' nodes have no CPU left: lower cluster.cpus_per_worker."
    if resource.startswith(TYPE_PREFIX):
        return "Some GPUs are of another type: unset cluster.accelerator_type."
    return f"Some nodes lack {resource}: lower it in cluster.resources, or remove it."
