"""Every use of Ray's private API. `pyproject.toml` allows only the release of Ray that tests/clusters has checked.

Each process needs a different part of Ray, and the rest would take seconds to import. So every function imports what
it needs, and subclasses of Ray's classes are defined inside functions. Ray pickles such classes by value.

Run as a script, this file is the head of a private Ray instance, and imports nothing of raytrain.
"""

import json
import logging
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from raytrain.launch.on_ray.connection import Connection

# A command mostly follows at once, and without one the controller sleeps before it asks again.
_COMMAND_WAIT_SECONDS = 1.0


def cpu_quota() -> int:
    """Returns this machine's CPUs as Ray counts them, which respects a container's quota."""
    from ray._private.utils import get_num_cpus

    return int(get_num_cpus(override_docker_cpu_warning=True))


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
    for name in ("ray.dashboard.modules.dashboard_sdk", "ray._private.runtime_env.packaging"):
        logging.getLogger(name).setLevel(logging.ERROR)


def trainer_class() -> Any:
    """Imports Ray Train, and returns a `TorchTrainer` whose controller takes its commands from the driver.

    Ray Train's own policies kill workers without a save to grow, retry a size that no longer fits, and wait for ever.
    A new controller for each worker group would cost several seconds more at each restart.
    """
    import ray
    from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
    from ray.train.v2._internal.constants import get_env_vars_to_propagate
    from ray.train.v2.api.config import FailureConfig
    from ray.train.v2.torch.torch_trainer import TorchTrainer

    controller, scaling_policy, failure_policy = controller_classes()

    class DirectedTrainer(TorchTrainer):
        """A trainer that starts no process that a run does not need, since each takes seconds to import Ray Train."""

        def __init__(
            self, train: Callable[..., None], coordinator: Any, connection: "Connection", **options: Any
        ) -> None:
            super().__init__(train, **options)
            self.coordinator = coordinator
            self.controller: Any = None
            self.abandoned = threading.Event()
            """Ends `fit` without the controller. A thread that still waits in Ray would crash the process's exit."""
            self._connection = connection

        def _create_default_callbacks(self) -> list[Any]:
            # No Ray Data is read, and placement groups go with Ray's job, unless that outlasts the command.
            unused = DatasetsCallback if self._connection.borrowed else DatasetsCallback | PlacementGroupCleanerCallback
            return [callback for callback in super()._create_default_callbacks() if not isinstance(callback, unused)]

        def _initialize_and_run_controller(self, **arguments: Any) -> Any:
            arguments["scaling_policy"] = scaling_policy(self.scaling_config, self.coordinator)
            arguments["failure_policy"] = failure_policy(FailureConfig())
            actor: Any = ray.remote(
                num_cpus=0,
                label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
                # A process with a runtime environment imports Ray twice. A private instance has the variables already.
                runtime_env={} if self._connection.private else {"env_vars": get_env_vars_to_propagate()},
            )(controller)
            self.controller = actor.remote(**arguments)
            running = self.controller.run.remote()
            while not ray.wait([running], timeout=0.5)[0]:
                if self.abandoned.is_set():
                    raise TimeoutError("The controller did not end.")
            ray.get(running)
            return ray.get(self.controller.get_result.remote())

    return DirectedTrainer


class _GroupEnded(Exception):
    """The old workers are gone, and no new ones should start yet."""


class _RunEnded(Exception):
    """The driver wants no more workers."""


class _NoBarrier:
    """Stands in for the actor behind `ray.train.report`, which no worker calls. It would cost a process."""

    def options(self, **_: Any) -> Self:
        return self

    def remote(self, **_: Any) -> Self:
        return self


def controller_classes() -> tuple[Any, Any, Any]:
    """Returns our versions of Ray Train's controller, scaling policy and failure policy. They import no torch."""
    from ray.train.v2._internal.execution import controller
    from ray.train.v2._internal.execution.failure_handling import FailureDecision, FailurePolicy
    from ray.train.v2._internal.execution.worker_group import WorkerGroup, state, worker_group

    class PlainWorkerGroup(WorkerGroup):
        """A group whose workers inherit the controller's runtime environment, and have none of their own."""

        @staticmethod
        def _get_worker_runtime_env(custom_runtime_env: Any) -> Any:
            return custom_runtime_env

    class TrainController(controller.TrainController):
        """Ray Train's controller, with those workers and no barrier."""

        worker_group_cls = PlainWorkerGroup

        def __init__(self, **arguments: Any) -> None:
            # This process is the run's own, so the patches reach nobody else.
            vars(worker_group)["SynchronizationActor"] = _NoBarrier()
            vars(state)["_shutdown_sync_actor"] = lambda _: None
            super().__init__(**arguments)

    class DirectedFailurePolicy(FailurePolicy):
        """Leaves it to the driver whether a failure ends the run."""

        def make_decision(self, training_failed_error: Any) -> FailureDecision:
            cause = getattr(training_failed_error, "controller_failure", None)
            return FailureDecision.RAISE if isinstance(cause, _RunEnded) else FailureDecision.RETRY

    return TrainController, _scaling_policy_class(), DirectedFailurePolicy


def _scaling_policy_class() -> Any:
    import ray
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError, WorkerHealthCheckFailedError
    from ray.train.v2._internal.execution.scaling_policy import NoopDecision, ResizeDecision, ScalingPolicy

    from raytrain.launch.on_ray.coordinator import Command, ControllerStatus
    from raytrain.periodic import ticks

    class DirectedScalingPolicy(ScalingPolicy):
        """Starts and ends worker groups as the driver commands, and reports how each one ended."""

        def __init__(self, scaling_config: Any, coordinator: Any) -> None:
            super().__init__(scaling_config)
            self._coordinator = coordinator
            self._status = ControllerStatus()
            self._started = Command()
            self._has_workers = False

        def make_decision_for_non_running_worker_group(self) -> Any:
            if self._has_workers:
                return self._resize()
            for _ in ticks(0.05, _COMMAND_WAIT_SECONDS):
                command = self._report()
                if command.group != self._started.group:
                    self._started = command
                    self._status = ControllerStatus(self._status.ended_group)
                    return self._resize()
            return NoopDecision()

        def make_decision_for_running_worker_group(self, worker_group_state: Any, worker_group_status: Any) -> Any:
            return self._resize() if self._report().action == "abort" else NoopDecision()

        def on_controller_start_worker_group(self, *, scaling_config: Any, num_workers: int) -> dict[str, str] | None:
            # The controller ends a group only on its way to starting another, so that start is broken off here.
            if self._has_workers:
                self._has_workers = False
                self._status.ended_group = self._started.group
                raise _GroupEnded
            self._has_workers = True
            return self._started.label_selector or None

        def after_controller_state_update(self, previous_state: Any, current_state: Any) -> None:
            error = getattr(current_state, "training_failed_error", None)
            cause = getattr(error, "controller_failure", None)
            if failures := getattr(error, "worker_failures", None):
                self._status.dead_ranks = tuple(
                    rank for rank, failure in failures.items() if isinstance(failure, WorkerHealthCheckFailedError)
                )
            elif isinstance(cause, WorkerGroupStartupTimeoutError):
                self._status.placement_timed_out = True
            elif cause and not isinstance(cause, _GroupEnded):
                original = cause.cause if isinstance(cause, ray.exceptions.RayTaskError) else cause
                self._status.start_error = f"{type(original).__name__}: {original}".strip()
                self._status.died_at_start = isinstance(original, ray.exceptions.RayActorError)

        def after_controller_start(self, train_run_context: Any) -> None:
            """Ray's would start an actor to talk to the autoscaler. The driver's placement groups do that."""

        def _get_num_workers_for_resource_request(self) -> int:
            return 0

        def _report(self) -> Command:
            try:
                command: Command = ray.get(self._coordinator.from_controller.remote(self._status))
            except ray.exceptions.ActorDiedError:
                raise _RunEnded from None
            if command.action == "end":
                raise _RunEnded
            return command

        def _resize(self) -> ResizeDecision:
            return ResizeDecision(self._started.num_workers, self.scaling_config._resources_per_worker_not_none)

    return DirectedScalingPolicy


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
        head.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the driver, which saves first.
    try:
        _run_head(sys.argv[1])
    finally:
        shutil.rmtree(sys.argv[1], ignore_errors=True)
