"""The `TorchTrainer` that the driver runs."""

import threading
from collections.abc import Callable
from typing import Any

import ray
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.train.v2.api.config import FailureConfig
from ray.train.v2.torch.torch_trainer import TorchTrainer

from raytrain.launch.on_ray.connection import Connection
from raytrain.launch.on_ray.ray_train.controller import DirectedFailurePolicy, DirectedScalingPolicy, TrainController


class DirectedTrainer(TorchTrainer):
    """A trainer whose controller takes its commands from the driver.

    It starts no process that a run does not need, since each takes seconds to import Ray Train.
    """

    def __init__(self, train: Callable[..., None], coordinator: Any, connection: Connection, **options: Any) -> None:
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
        arguments["scaling_policy"] = DirectedScalingPolicy(self.scaling_config, self.coordinator)
        arguments["failure_policy"] = DirectedFailurePolicy(FailureConfig())
        actor: Any = ray.remote(
            num_cpus=0,
            label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
            # A process with a runtime environment imports Ray twice. A private instance has the variables already.
            runtime_env={} if self._connection.private else {"env_vars": get_env_vars_to_propagate()},
        )(TrainController)
        self.controller = actor.remote(**arguments)
        running = self.controller.run.remote()
        while not ray.wait([running], timeout=0.5)[0]:
            if self.abandoned.is_set():
                raise TimeoutError("The controller did not end.")
        ray.get(running)
        return ray.get(self.controller.get_result.remote())
