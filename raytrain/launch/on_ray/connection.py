"""Joins the Ray cluster that this command runs on, or starts a private one."""

import contextlib
import math
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from raytrain.config.cluster import ClusterSettings
from raytrain.errors import InputError

# Read by Ray Train's controller. Its defaults take seconds to notice a dead worker, and half a minute to end the rest.
_CONTROLLER_VARIABLES = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "10",  # For its room alone, which the driver has just seen free.
    "RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S": "inf",  # The driver watches for hangs, and for drain notices.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "TORCH_PROCESS_GROUP_SHUTDOWN_TIMEOUT_S": "1",
}
_DRIVER_VARIABLES = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_COLOR_PREFIX": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
}
_LOCAL_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Listen on the loopback address only.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "0",
}


@contextlib.contextmanager
def connected(cluster: ClusterSettings, waiting: Callable[[str], None]) -> Iterator[bool]:
    """Yields whether the cluster is a private one, which cannot grow."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        with _defaults({**_CONTROLLER_VARIABLES, **_DRIVER_VARIABLES}):
            yield False
        return
    address = cluster_address()
    private = address is None
    # A job's own runtime environment is in os.environ by now, and Ray refuses a second value for any of its keys.
    unset = {name: value for name, value in _CONTROLLER_VARIABLES.items() if name not in os.environ}
    waiting("Starting a local Ray instance..." if private else f"Joining the Ray cluster at {address}...")
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(_defaults({**unset, **_DRIVER_VARIABLES, **(_LOCAL_VARIABLES if private else {})}))
        import ray

        if private:
            # Ray puts sockets in this folder, and a socket's path has about 100 bytes at most.
            short = tempfile.gettempdir() if len(tempfile.gettempdir()) < 25 else "/tmp"
            folder = tempfile.mkdtemp(prefix="ray-", dir=short)
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            cleanup.callback(ray.shutdown)
            cpus = math.ceil(cluster.max_workers * cluster.cpus_per_worker)
            ray.init("local", num_cpus=cpus, include_dashboard=False, object_store_memory=100 << 20, _temp_dir=folder)
        else:
            cleanup.callback(ray.shutdown)
            _join(str(address), unset)
        yield private


def cluster_address() -> str | None:
    """Of the cluster that this command would join."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return "auto"
    address = os.environ.get("RAY_ADDRESS") or _running_cluster()
    return None if address == "local" else address


def _join(address: str, variables: dict[str, str]) -> None:
    import ray

    advice = "Correct RAY_ADDRESS, or unset it to train on this machine."
    if address.startswith("ray://"):
        raise InputError("Ray Train does not run through Ray Client (ray://). Run this command with `ray job submit`.")
    if address != "auto" and "://" not in address and not _answers(address):
        raise InputError(f"No Ray cluster answers at {address}. {advice}")
    try:
        ray.init(address, runtime_env={"env_vars": variables})
    except Exception as error:  # A refused token, a wrong version and a wrong address each raise another class.
        raise InputError(f"Cannot join the Ray cluster at {address}: {error} {advice}") from None


def _running_cluster() -> str | None:
    """The cluster that `ray start` left on this machine. Its address file outlives it."""
    root = os.environ.get("RAY_TMPDIR") or (sys.platform == "linux" and os.environ.get("TMPDIR")) or "/tmp"
    with contextlib.suppress(OSError):
        address = Path(root, "ray", "ray_current_cluster").read_text().strip()
        return address if _answers(address) else None
    return None


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    with contextlib.suppress(OSError, ValueError), socket.create_connection((host.strip("[]"), int(port)), timeout=5):
        return True
    return False


@contextlib.contextmanager
def _defaults(variables: dict[str, str]) -> Iterator[None]:
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
