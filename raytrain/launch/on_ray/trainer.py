"""A TorchTrainer whose controller asks the driver before it starts any group of workers.

Ray Train's own policies kill workers without a save to grow, retry a size that no longer fits, and wait for ever.
A controller for each group would cost several seconds more at each restart. The policy classes are internal to Ray,
so tests/clusters pins all that is assumed of them here.
"""

from dataclasses import replace
from typing import Any

import ray
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError, WorkerHealthCheckFailedError
from ray.train.v2._internal.execution.failure_handling import FailureDecision, FailurePolicy
from ray.train.v2._internal.execution.scaling_policy import NoopDecision, ResizeDecision, ScalingPolicy
from ray.train.v2.api.config import FailureConfig

from raytrain.collector import collector_paused
from raytrain.launch.on_ray.board import ControllerNote, Orders

with collector_paused():  # The controller imports torch here.
    from ray.train.v2.torch.torch_trainer import TorchTrainer


class DirectedTrainer(TorchTrainer):
    board: Any

    def _create_default_callbacks(self) -> list[Any]:
        """Without the one for Ray Data, which starts a process of its own for each group."""
        return [each for each in super()._create_default_callbacks() if not isinstance(each, DatasetsCallback)]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        policy = _Directed(self.scaling_config, self.board)
        return super()._initialize_and_run_controller(
            **{**arguments, "scaling_policy": policy, "failure_policy": _Deferring(FailureConfig())}
        )


class _Cleared(Exception):
    """The old workers are gone, and no new ones should start yet."""


class _Ended(Exception):
    """The driver wants no more workers."""


class _Deferring(FailurePolicy):
    def make_decision(self, training_failed_error: Any) -> FailureDecision:
        cause = getattr(training_failed_error, "controller_failure", None)
        return FailureDecision.RAISE if isinstance(cause, _Ended) else FailureDecision.RETRY


class _Directed(ScalingPolicy):
    def __init__(self, scaling_config: Any, board: Any) -> None:
        super().__init__(scaling_config)
        self._board, self._note, self._started = board, ControllerNote(None), Orders()
        self._has_workers = False

    def make_decision_for_non_running_worker_group(self) -> Any:
        if self._has_workers:
            return self._resize()
        orders = self._orders()
        if orders.group == self._started.group:
            return NoopDecision()
        self._started, self._note = orders, ControllerNote(self._note.actor, self._note.ended)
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
        self._note = ControllerNote(ray.get_runtime_context().current_actor)

    def _get_num_workers_for_resource_request(self) -> int:
        return 0  # The driver's placement groups tell the autoscaler what is needed.

    def _orders(self) -> Orders:
        try:
            orders: Orders = ray.get(self._board.from_controller.remote(self._note))
        except ray.exceptions.ActorDiedError:
            raise _Ended from None
        if orders.action == "end":
            raise _Ended
        return orders

    def _resize(self) -> ResizeDecision:
        return ResizeDecision(self._started.size, self.scaling_config._resources_per_worker_not_none)
