"""The uses of Ray's private API, other than Ray Train's. `pyproject.toml` allows only the tested release of Ray.

Each process needs a different part of Ray, and the rest would take seconds to import. So every function imports what
it needs.

Run as a script, this file is the head of a private Ray instance, and imports nothing of raytrain.
"""

import json
import logging
import os
import shutil
import signal
import sys
from typing import Any


def cpu_quota() -> int:
    """Returns this machine's CPUs as Ray counts them, which respects a container's quota."""
    from ray._private.utils import get_num_cpus

    return int(get_num_cpus(override_docker_cpu_warning=True))


def memory_in_use() -> float:
    """Returns the share of this machine's memory, or of its container's, that Ray counts as used."""
    from ray._common.utils import get_system_memory
    from ray._private.utils import get_used_memory

    return float(get_used_memory() / get_system_memory())


def machine_memory() -> int:
    """Returns the bytes of memory that this machine has, or its container's limit."""
    from ray._common.utils import get_system_memory

    return int(get_system_memory())


def name_this_process(name: str) -> None:
    """Has Ray put this name before the lines that it forwards from this worker to the driver."""
    from ray._private.ray_constants import LOG_PREFIX_ACTOR_NAME

    for stream in (sys.stdout, sys.stderr):
        stream.write(f"{LOG_PREFIX_ACTOR_NAME}{name}\n")
        stream.flush()


def assume_gpus(gpu_ids: list[str]) -> None:
    """Has Ray report these GPUs as this process's own, though it holds no resources."""
    from ray._private.worker import global_worker

    vars(global_worker)["get_accelerator_ids_for_accelerator_resource"] = lambda name, _: gpu_ids * (name == "GPU")


def available_resources_per_node() -> dict[str, dict[str, float]]:
    from ray._private import state

    return dict(state.available_resources_per_node())


def draining_nodes() -> set[str]:
    """Returns the ids of the nodes that have a drain notice. Ray Train's own watcher would cost a process."""
    from ray._private import state

    return set(state.state.get_draining_nodes())


def is_infeasible(placement_group_id: str) -> bool:
    """Returns whether the autoscaler has found no type of node that it could start for a placement group."""
    import ray
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]

    worker: Any = ray._private.worker.global_worker
    reply = GetClusterStatusReply.FromString(worker.gcs_client.get_cluster_status(timeout_s=10))
    requests = reply.autoscaling_state.infeasible_gang_resource_requests
    return any(request.details.startswith(placement_group_id) for request in requests)


def silence_job_client() -> None:
    for name in ("dashboard.modules.dashboard_sdk", "dashboard.modules.job.sdk", "_private.runtime_env.packaging"):
        logging.getLogger(f"ray.{name}").setLevel(logging.ERROR)


def leave_sigterm_to_the_driver() -> None:
    """Has a private instance's worker pass over SIGTERM. It starts with that blocked, which its children must not."""
    from ray._private import utils

    utils.set_sigterm_handler = lambda sigterm_handler: None  # Ray's would end the worker.
    signal.signal(signal.SIGTERM, lambda *_: None)  # Unlike SIG_IGN, this is not inherited by a program that it runs.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def _run_head(folder: str) -> None:
    """Reads the head's resources from standard input, prints its address, and ends when that input closes.

    So it ends with the driver, however that dies. `ray.init` would also start an autoscaler and a dashboard server,
    even with the dashboard off. They take seconds, the server probes for a cloud, and no option leaves them out.
    """
    from ray._private import utils
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.resource_isolation_config import ResourceIsolationConfig

    class Head(Node):
        """A head node that learns its resources only when its raylet needs them."""

        def start_api_server(self, **_: Any) -> None:
            pass

        def start_ray_processes(self) -> None:
            self.start_log_monitor()  # type: ignore[no-untyped-call]
            if not (line := sys.stdin.readline()):
                sys.exit()
            request = json.loads(line)
            os.environ.update(request["variables"])
            self._ray_params.update(num_cpus=request["cpus"], num_gpus=request["gpus"])
            super().start_ray_processes()  # type: ignore[no-untyped-call]

    to_driver = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # Ray would import all that a dashboard needs, and start its agent with the modules that serve one.
    utils.get_dashboard_dependency_error = lambda: ImportError("There is no dashboard.")
    ensure_token_if_auth_enabled()
    parameters = RayParams(
        temp_dir=folder,
        object_store_memory=100 << 20,
        no_monitor=True,
        include_log_monitor=False,  # type: ignore[arg-type]
        resource_isolation_config=ResourceIsolationConfig(enable_resource_isolation=False),
    )
    head = Head(parameters, head=True, shutdown_at_exit=False, ray_init_cluster=True)
    try:
        print(head.gcs_address, file=to_driver, flush=True)
        sys.stdin.read()
    finally:
        head.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the driver, which saves first.
    try:
        _run_head(sys.argv[1])
    finally:
        shutil.rmtree(sys.argv[1], ignore_errors=True)
