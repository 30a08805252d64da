"""Ray Train's controller, made to ask the driver before it starts any group of workers. It imports no torch.

Ray Train's own policies kill workers without a save to grow, retry a size that no longer fits, and wait for ever.
A controller for each group would cost several seconds more at each restart. These classes are internal to Ray,
so tests/clusters pins all that is assumed of them here.
"""

import time
from dataclasses import replace
from typing import Any, Self

import ray
from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError, WorkerHealthCheckFailedError
from ray.train.v2._internal.execution.controller import TrainController as RaysController
from ray.train.v2._internal.execution.failure_handling import FailureDecision, FailurePolicy
from ray.train.v2._internal.execution.scaling_policy import NoopDecision, ResizeDecision, ScalingPolicy
from ray.train.v2._internal.execution.worker_group import WorkerGroup, state, worker_group

from raytrain.launch.on_ray.coordinator import Command, ControllerNote

_EAGER_SECONDS = 1.0  # Orders mostly follow at once, and without them the controller rests before it asks again.


class _Workers(WorkerGroup):
    """They inherit the controller's runtime environment, and need none of their own."""

    @staticmethod
    def _get_worker_runtime_env(custom_runtime_env: Any) -> Any:
        return custom_runtime_env


class _NoBarrier:
    """Stands in for the actor behind `ray.train.report`, which no worker calls. It would cost a process."""

    def options(self, **_: Any) -> Self:
        return self

    def remote(self, **_: Any) -> Self:
        return self


class TrainController(RaysController):
    """Ray Train's controller, with those workers and no barrier."""

    worker_group_cls = _Workers

    def __init__(self, **arguments: Any) -> None:
        # This process is the run's own.
        vars(worker_group)["SynchronizationActor"] = _NoBarrier()
        vars(state)["_shutdown_sync_actor"] = lambda _: None
        super().__init__(**arguments)


class _Cleared(Exception):
    """The old workers are gone, and no new ones should start yet."""


class _Ended(Exception):
    """The driver wants no more workers."""


class DeferringFailures(FailurePolicy):
    """Leaves it to the driver whether a failure ends the run."""

    def make_decision(self, training_failed_error: Any) -> FailureDecision:
        cause = getattr(training_failed_error, "controller_failure", None)
        return FailureDecision.RAISE if isinstance(cause, _Ended) else FailureDecision.RETRY


class DirectedScaling(ScalingPolicy):
    """Starts and ends groups of workers as the board orders."""

    def __init__(self, scaling_config: Any, board: Any) -> None:
        super().__init__(scaling_config)
        self._board, self._note, self._started = board, ControllerNote(), Command()
        self._has_workers = False

    def make_decision_for_non_running_worker_group(self) -> Any:
        if self._has_workers:
            return self._resize()
        deadline = time.monotonic() + _EAGER_SECONDS
        while (orders := self._orders()).group == self._started.group:
            if time.monotonic() > deadline:
                return NoopDecision()
            time.sleep(0.05)
        self._started, self._note = orders, ControllerNote(self._note.ended)
        return self._resize()

    def make_decision_for_running_worker_group(self, worker_group_state: Any, worker_group_status: Any) -> Any:
        return self._resize() if self._orders().action == "abort" else NoopDecision()

    def on_controller_start_worker_group(self, *, scaling_config: Any, num_workers: int) -> dict[str, str] | None:
        """The controller ends a group only on its way to starting another, so that start is broken off here."""
        if self._has_workers:
            self._has_workers, self._note = False, replace(self._note, ended=self._started.group)
            raise _Cleared
        self._has_workers = True
        return self._started.selector or None

    def after_controller_state_update(self, previous_state: Any, current_state: Any) -> None:
        error = getattr(current_state, "training_failed_error", None)
        if failures := getattr(error, "worker_failures", None):
            dead = tuple(rank for rank, each in failures.items() if isinstance(each, WorkerHealthCheckFailedError))
            self._note = replace(self._note, dead_ranks=dead)
        elif isinstance(cause := getattr(error, "controller_failure", None), WorkerGroupStartupTimeoutError):
            self._note = replace(self._note, lost_room=True)
        elif cause and not isinstance(cause, _Cleared):
            original = cause.cause if isinstance(cause, ray.exceptions.RayTaskError) else cause
            self._note = replace(self._note, start_problem=f"{type(original).__name__}: {original}".strip())

    def after_controller_start(self, train_run_context: Any) -> None:
        """Ray's would start an actor to talk to the autoscaler. The driver's placement groups do that."""

    def _get_num_workers_for_resource_request(self) -> int:
        return 0

    def _orders(self) -> Command:
        try:
            orders: Command = ray.get(self._board.from_controller.remote(self._note))
        except ray.exceptions.ActorDiedError:
            raise _Ended from None
        if orders.action == "end":
            raise _Ended
        return orders

    def _resize(self) -> ResizeDecision:
        return ResizeDecision(self._started.size, self.scaling_config._resources_per_worker_not_none)
