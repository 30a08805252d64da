"""Ray Train's controller, with policies that follow the driver's commands. It imports no torch.

Ray Train's own policies kill workers without a save to grow, retry a size that no longer fits, and wait for ever.
A new controller for each worker group would cost several seconds more at each restart.
"""

from typing import Any, Self

import ray
from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError, WorkerHealthCheckFailedError
from ray.train.v2._internal.execution import controller
from ray.train.v2._internal.execution.failure_handling import FailureDecision, FailurePolicy
from ray.train.v2._internal.execution.scaling_policy import NoopDecision, ResizeDecision, ScalingPolicy
from ray.train.v2._internal.execution.worker_group import state, worker_group

from raytrain.launch.on_ray.coordinator import Command, ControllerStatus
from raytrain.launch.on_ray.ray_train.worker_group import WorkerGroups, kill_workers
from raytrain.periodic import ticks

# A command mostly follows at once, and without one the controller sleeps before it asks again.
_COMMAND_WAIT_SECONDS = 1.0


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


class TrainController(controller.TrainController):
    """Ray Train's controller, with raytrain's worker groups and no barrier."""

    def __init__(self, **arguments: Any) -> None:
        # This process is the run's own, so the patches reach nobody else.
        vars(worker_group)["SynchronizationActor"] = _NoBarrier()
        vars(state).update(_shutdown_sync_actor=lambda _: None, _shutdown_workers=kill_workers)
        self.worker_group_cls = arguments["scaling_policy"].groups
        super().__init__(**arguments)


class DirectedFailurePolicy(FailurePolicy):
    """Leaves it to the driver whether a failure ends the run."""

    def make_decision(self, training_failed_error: Any) -> FailureDecision:
        cause = getattr(training_failed_error, "controller_failure", None)
        return FailureDecision.RAISE if isinstance(cause, _RunEnded) else FailureDecision.RETRY


class DirectedScalingPolicy(ScalingPolicy):
    """Starts and ends worker groups as the driver commands, and reports how each one ended."""

    def __init__(self, scaling_config: Any, coordinator: Any) -> None:
        super().__init__(scaling_config)
        self.groups = WorkerGroups(coordinator)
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
        command = self._report()
        if command.action == "train" and command.wants_standbys:
            self.groups.start_standbys()
        return self._resize() if command.action == "abort" else NoopDecision()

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
