"""What Ray knows of the cluster's nodes."""

import contextlib
import re
import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]

from raytrain.config.cluster import ClusterSettings, sharers
from raytrain.errors import TrainingError
from raytrain.launch.on_ray.answers import ANSWERS
from raytrain.tracking.formatting import counted

_APPLE_CHIP = re.compile(r"accelerator_type:M\d(-\w+)?")


@ANSWERS.awaited
def node_names() -> dict[str, str]:
    """By id: the name given to `ray start`, or else the host's."""
    return {
        node["NodeID"]: node["NodeManagerHostname" if node["NodeName"] == node["NodeManagerAddress"] else "NodeName"]
        for node in ray.nodes()
    }


@ANSWERS.awaited
def node_resources() -> dict[str, dict[str, float]]:
    """Of the live nodes, by id. Ray counts Apple's GPUs, which are not CUDA's, and this does not."""
    nodes = {node["NodeID"]: dict(node["Resources"]) for node in ray.nodes() if node["Alive"]}
    for resources in nodes.values():
        if any(map(_APPLE_CHIP.fullmatch, resources)):
            resources.pop("GPU", None)
    return nodes


@ANSWERS.awaited
def taken_gpus() -> float:
    return float(ray.cluster_resources().get("GPU", 0) - ray.available_resources().get("GPU", 0))


@ANSWERS.awaited
def has_node_groups() -> bool:
    """KubeRay and Ray's autoscaler put their nodes in groups, which may grow."""
    return any("ray.io/node-group" in node["Labels"] for node in ray.nodes())


def is_beyond_the_autoscaler(placement_group_id: str) -> bool:
    """Whether it has found no kind of node that it could start for that group."""
    worker: Any = ray._private.worker.global_worker
    reply = GetClusterStatusReply.FromString(worker.gcs_client.get_cluster_status(timeout_s=10))
    requests = reply.autoscaling_state.infeasible_gang_resource_requests
    return any(request.details.startswith(placement_group_id) for request in requests)


@ANSWERS.awaited
def live_nodes() -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}


@ANSWERS.awaited
def draining_nodes() -> set[str]:
    """Those with a notice that they will go. Ray Train's own watcher makes this call, from a process of its own."""
    return set(ray._private.state.state.get_draining_nodes())


@ANSWERS.awaited
def gone(node_id: str) -> bool:
    """Ray takes some 15 s to give a node up, and meanwhile still places work on it."""
    node = next((node for node in ray.nodes() if node["NodeID"] == node_id and node["Alive"]), None)
    with contextlib.suppress(OSError):
        if node:
            socket.create_connection((node["NodeManagerAddress"], node["NodeManagerPort"]), timeout=1).close()
            return False
    return True


Resources = Mapping[str, float]
TYPE_PREFIX = "accelerator_type:"


@dataclass(frozen=True)
class WorkerResources:
    """The resources of one worker, and the range of workers to ask Ray for."""

    cluster: ClusterSettings
    cpus: float
    gpus: float
    fewest: int
    most: int

    @classmethod
    def of(cls, cluster: ClusterSettings, has_gpus: bool) -> "WorkerResources":
        gpus = cluster.gpus_per_worker
        if gpus is None:
            gpus = float(has_gpus or cluster.accelerator_type is not None)
        return cls(cluster, cluster.cpus_per_worker, gpus, cluster.min_workers, cluster.max_workers)

    def at_most(self, workers: int) -> "WorkerResources":
        """No GPU is held for nothing. CPU workers that were asked for by number all start."""
        fewest = min(self.fewest, workers) if self.gpus else self.fewest
        return replace(self, fewest=fewest, most=max(fewest, min(self.most, workers)))

    @property
    def bundle(self) -> dict[str, float]:
        """An accelerator type is a resource of which Ray Train, too, asks for a trace."""
        bundle = self.bundle_of_any_type
        if self.cluster.accelerator_type:
            bundle[TYPE_PREFIX + self.cluster.accelerator_type] = 0.001
        return bundle

    @property
    def bundle_of_any_type(self) -> dict[str, float]:
        return {"CPU": self.cpus, **self._scarce}

    @property
    def backend(self) -> str:
        """NCCL refuses two ranks on one GPU."""
        return "nccl" if self.gpus == 1 else "gloo"

    @property
    def _scarce(self) -> dict[str, float]:
        return {**({"GPU": self.gpus} if self.gpus else {}), **self.cluster.resources}

    def fit_on(self, nodes: Iterable[Resources], ignoring: str | None = None) -> int:
        """How many workers those nodes can take."""
        wanted = {name: amount for name, amount in self.bundle.items() if name != ignoring}
        return sum(min(_fit(name, amount, node) for name, amount in wanted.items()) for node in nodes)

    def workers(self, count: int) -> str:
        shown = self._scarce if self.gpus else {"CPU": self.cluster.cpus_per_worker, **self._scarce}
        each = " and ".join(f"{amount:g} {name}" for name, amount in shown.items())
        kind = f" ({self.cluster.accelerator_type})" if self.cluster.accelerator_type else ""
        return f"{counted(count, 'worker')} with {each}{kind}{' each' if count > 1 else ''}"

    def waiting(self) -> str:
        return f"Waiting for room for {self.workers(self.fewest)}; the cluster has {self.supply()}..."

    def not_met(self) -> TrainingError:
        less = "Lower cluster.workers" if self.fewest > 1 else "Ask for less under cluster"
        return TrainingError(
            f"Waited {self.cluster.wait_seconds:g} s for {self.workers(self.fewest)}; the cluster has "
            f"{self.supply()}. {less}, or raise cluster.wait_seconds."
        )

    @ANSWERS.awaited
    def supply(self, with_cpus: bool = True) -> str:
        """What the cluster has of each thing that is needed."""
        import ray

        total, free = ray.cluster_resources(), ray.available_resources()
        parts = [
            f"{total.get(name, 0):g} {name}{'s' * (name in ('CPU', 'GPU') and total.get(name) != 1)}"
            + (f" ({free.get(name, 0):g} free)" if free.get(name, 0) < total.get(name, 0) else "")
            for name in (*self._scarce, "CPU")
            if with_cpus or name != "CPU"
        ]
        if self.cluster.accelerator_type:
            parts.append(_types(total))
        return " and ".join(parts)


def _fit(name: str, amount: float, node: Resources) -> int:
    if name == "GPU":
        return int(node.get(name, 0)) * sharers(amount)
    return int(node.get(name, 0) / amount + 1e-6)


def _types(resources: Resources) -> str:
    kinds = sorted(name.removeprefix(TYPE_PREFIX) for name in resources if name.startswith(TYPE_PREFIX))
    if not kinds:
        return "no accelerator type"
    return f"the accelerator type{'s' if len(kinds) > 1 else ''} {', '.join(kinds)}"
