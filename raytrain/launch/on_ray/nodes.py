"""What Ray knows of the cluster's nodes."""

import contextlib
import socket

import ray


def node_names() -> dict[str, str]:
    """By id: the name given to `ray start`, or else the host's."""
    return {
        node["NodeID"]: node["NodeManagerHostname" if node["NodeName"] == node["NodeManagerAddress"] else "NodeName"]
        for node in ray.nodes()
    }


def live_nodes() -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}


def draining_nodes() -> set[str]:
    """Those with a notice that they will go. Ray Train's own watcher makes this call, from a process of its own."""
    return set(ray._private.state.state.get_draining_nodes())


def gone(node_id: str) -> bool:
    """Ray takes some 15 s to give a node up, and meanwhile still places work on it."""
    node = next((node for node in ray.nodes() if node["NodeID"] == node_id and node["Alive"]), None)
    with contextlib.suppress(OSError):
        if node:
            socket.create_connection((node["NodeManagerAddress"], node["NodeManagerPort"]), timeout=1).close()
            return False
    return True
