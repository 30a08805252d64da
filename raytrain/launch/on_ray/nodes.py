"""The resources that a worker needs, and those that the cluster's nodes have.

Ray is imported only to ask about the nodes, so that a command which never joins a cluster does not wait for it.
"""

import re
import socket
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from raytrain.config.cluster import ClusterSettings, workers_per_gpu
from raytrain.errors import NoRoomError
from raytrain.launch.on_ray.timeouts import RAY_CALLS
from raytrain.tracking.formatting import counted

Resources = Mapping[str, float]
TYPE_PREFIX = "accelerator_type:"
_APPLE_CHIP = re.compile(r"accelerator_type:M\d(-\w+)?")
_CONNECT_SECONDS = 2  # A first packet that is lost is sent again after one.
_MAX_CONNECTIONS = 128


@dataclass(frozen=True)
class WorkerResources:
    """The resources of one worker, and the range of workers to ask Ray for."""

    cluster: ClusterSettings
    cpus: float
    gpus: float
    min_workers: int
    max_workers: int

    @classmethod
    def of(cls, cluster: ClusterSettings, has_gpus: bool) -> "WorkerResources":
        gpus = cluster.gpus_per_worker
        if gpus is None:
            gpus = 1.0 if has_gpus or cluster.accelerator_type is not None else 0.0
        return cls(cluster, cluster.cpus_per_worker, gpus, cluster.min_workers, cluster.max_workers)

    def at_most(self, workers: int) -> "WorkerResources":
        """Caps the range, so that no GPU is held for nothing. CPU workers that were asked for by number all start."""
        minimum = min(self.min_workers, workers) if self.gpus else self.min_workers
        return replace(self, min_workers=minimum, max_workers=max(minimum, min(self.max_workers, workers)))

    @property
    def bundle(self) -> dict[str, float]:
        """One worker's bundle in a placement group."""
        bundle = self.bundle_of_any_type
        if self.cluster.accelerator_type:
            bundle[TYPE_PREFIX + self.cluster.accelerator_type] = 0.001  # The amount that Ray Train asks for.
        return bundle

    @property
    def bundle_of_any_type(self) -> dict[str, float]:
        return {"CPU": self.cpus, **self._besides_cpus}

    @property
    def backend(self) -> str:
        return "nccl" if self.gpus == 1 else "gloo"  # NCCL refuses two ranks on one GPU.

    @property
    def _besides_cpus(self) -> dict[str, float]:
        return {"GPU": self.gpus, **self.cluster.resources} if self.gpus else self.cluster.resources

    def capacity_of(self, nodes: Iterable[Resources], ignoring: str | None = None) -> int:
        """Returns how many workers those nodes can take."""
        wanted = {name: amount for name, amount in self.bundle.items() if name != ignoring}
        return sum(min(_capacity(node, name, amount) for name, amount in wanted.items()) for node in nodes)

    def describe(self, workers: int) -> str:
        """Returns a phrase such as "2 workers with 1 GPU each"."""
        shown = self._besides_cpus if self.gpus else {"CPU": self.cluster.cpus_per_worker, **self._besides_cpus}
        text = " and ".join(f"{amount:g} {name}" for name, amount in shown.items())
        if self.cluster.accelerator_type:
            text += f" ({self.cluster.accelerator_type})"
        if workers > 1:
            text += " each"
        return f"{counted(workers, 'worker')} with {text}"

    @RAY_CALLS.with_timeout
    def describe_cluster(self, with_cpus: bool = True) -> str:
        """Says how much the cluster has of each resource that a worker needs."""
        import ray

        total = ray.cluster_resources()
        free = ray.available_resources()
        names = [name for name in (*self._besides_cpus, "CPU") if with_cpus or name != "CPU"]
        parts = [_describe_amount(name, total.get(name, 0), free.get(name, 0)) for name in names]
        if self.cluster.accelerator_type:
            parts.append(_describe_types(total))
        return " and ".join(parts)

    def waiting_message(self) -> str:
        return f"Waiting for room for {self.describe(self.min_workers)}; the cluster has {self.describe_cluster()}..."

    def timeout_error(self) -> NoRoomError:
        advice = "Lower cluster.workers" if self.min_workers > 1 else "Ask for less under cluster"
        return NoRoomError(
            f"Waited {self.cluster.wait_seconds:g} s for {self.describe(self.min_workers)}; the cluster has "
            f"{self.describe_cluster()}. {advice}, or raise cluster.wait_seconds."
        )


def _capacity(node: Resources, name: str, amount: float) -> int:
    if name == "GPU":  # A worker's fraction cannot span two GPUs.
        return int(node.get(name, 0)) * workers_per_gpu(amount)
    return int(node.get(name, 0) / amount + 1e-6)


def _describe_amount(name: str, total: float, free: float) -> str:
    text = f"{total:g} {name}"
    if name in ("CPU", "GPU") and total != 1:
        text += "s"
    return f"{text} ({free:g} free)" if free < total else text


def _describe_types(resources: Resources) -> str:
    types = sorted(name.removeprefix(TYPE_PREFIX) for name in resources if name.startswith(TYPE_PREFIX))
    if not types:
        return "no accelerator type"
    return f"the accelerator {'types' if len(types) > 1 else 'type'} {', '.join(types)}"


@RAY_CALLS.with_timeout
def _nodes() -> dict[str, dict[str, Any]]:
    import ray

    return {node["NodeID"]: node for node in ray.nodes()}


def live_nodes() -> dict[str, dict[str, Any]]:
    """Returns Ray's record of each live node, by id."""
    return {node_id: node for node_id, node in _nodes().items() if node["Alive"]}


def node_name(node_id: str) -> str:
    """Returns the name that was given to `ray start`, or else the host's."""
    if (node := _nodes().get(node_id)) is None:
        return node_id
    is_named = node["NodeName"] != node["NodeManagerAddress"]
    return str(node["NodeName"] if is_named else node["NodeManagerHostname"])


def node_resources() -> dict[str, dict[str, float]]:
    """Returns the resources of each live node, by id, without Apple's GPUs, which Ray counts and CUDA cannot use."""
    nodes = {node_id: dict(node["Resources"]) for node_id, node in live_nodes().items()}
    for resources in nodes.values():
        if any(map(_APPLE_CHIP.fullmatch, resources)):
            resources.pop("GPU", None)
    return nodes


@RAY_CALLS.with_timeout
def gpus_in_use() -> float:
    import ray

    return float(ray.cluster_resources().get("GPU", 0) - ray.available_resources().get("GPU", 0))


def has_node_groups() -> bool:
    """Returns whether the cluster may grow: KubeRay and Ray's autoscaler put their nodes in groups."""
    return any("ray.io/node-group" in node["Labels"] for node in _nodes().values())


@RAY_CALLS.with_timeout
def unreachable(node_ids: Collection[str]) -> set[str]:
    """Tries to connect to the nodes. Ray takes up to a minute to give one up, and meanwhile still places work on it."""
    nodes = live_nodes()

    def answers(node_id: str) -> bool:
        node = nodes.get(node_id)
        return bool(node and accepts_connections(node["NodeManagerAddress"], node["NodeManagerPort"], _CONNECT_SECONDS))

    with ThreadPoolExecutor(_MAX_CONNECTIONS) as pool:
        return {node_id for node_id, is_up in zip(node_ids, pool.map(answers, node_ids), strict=True) if not is_up}


def accepts_connections(host: str, port: int | str, timeout: float) -> bool:
    try:
        socket.create_connection((host, int(port)), timeout).close()
    except (OSError, ValueError):
        return False
    return True
