"""The process of a private Ray instance. It is run as a script, and imports nothing of raytrain.

It reads its resources from standard input, answers with its address, and ends when that input closes. So it ends
with the driver, however that dies.

`ray.init` would also start an autoscaler and a dashboard server, even with the dashboard off. They take seconds, and
the server probes for a cloud. No option of it leaves them out.
"""

import json
import os
import shutil
import signal
import sys
from typing import Any

from ray._private import utils
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.resource_isolation_config import ResourceIsolationConfig


class _Head(Node):
    """A head node that learns its resources only when its raylet needs them."""

    def start_api_server(self, **_: Any) -> None:
        pass

    def start_ray_processes(self) -> None:
        self.start_log_monitor()  # type: ignore[no-untyped-call]
        if not (line := sys.stdin.readline()):
            sys.exit()
        order = json.loads(line)
        os.environ.update(order["variables"])
        self._ray_params.update(num_cpus=order["cpus"], num_gpus=order["gpus"])
        super().start_ray_processes()  # type: ignore[no-untyped-call]


def main(folder: str) -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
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
    head = _Head(parameters, head=True, shutdown_at_exit=False, ray_init_cluster=True)
    try:
        print(head.gcs_address, file=answers, flush=True)
        sys.stdin.read()
    finally:
        head.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the driver, which saves first.
    try:
        main(sys.argv[1])
    finally:
        shutil.rmtree(sys.argv[1], ignore_errors=True)
