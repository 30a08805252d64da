"""What Ray knows of the cluster's nodes."""

import contextlib
import re
import socket
from typing import Any

import ray
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]

from raytrain.launch.on_ray.answers import ANSWERS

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
