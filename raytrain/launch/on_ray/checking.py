"""Runs the checks before step 1 on each node, once, and before any worker is placed there."""

from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raytrain.engine.job import Job
from raytrain.launch.node_checks import problem_here, versions
from raytrain.launch.on_ray.answers import ANSWERS


@dataclass(frozen=True)
class Place:
    node_id: str
    group: PlacementGroup
    index: int


class NodeChecks:
    def __init__(self, job: Job, gpus: float, trusted: set[str]) -> None:
        self._job, self._gpus = job.to_bytes(), gpus
        self._passed = set(trusted)
        self._running: dict[str, Any] = {}

    def have_passed(self, places: list[Place]) -> bool:
        return all(place.node_id in self._passed for place in places)

    @ANSWERS.awaited
    def problems(self, places: list[Place], patient: bool) -> dict[str, str]:
        """Starts the checks that these places need, and returns what the finished ones found, by node. Never waits."""
        for place in places:
            if place.node_id not in self._passed and place.node_id not in self._running:
                within = PlacementGroupSchedulingStrategy(place.group, place.index)
                task: Any = ray.remote(max_calls=1, max_retries=0)(problem_here)
                self._running[place.node_id] = task.options(
                    num_cpus=0, num_gpus=self._gpus, scheduling_strategy=within
                ).remote(self._job, versions(), self._gpus > 0, patient)
        found = {}
        for node_id, result in list(self._running.items()):
            if ray.wait([result], timeout=0)[0]:
                del self._running[node_id]
                try:
                    problem = ray.get(result)
                except (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError) as error:
                    last_line = str(error).strip().rpartition("\n")[2]
                    problem = f"cannot run raytrain: {last_line}. Install the driver's packages on every node."
                except ray.exceptions.RayError:
                    continue  # The node, or the place on it, has gone.
                if problem:
                    found[node_id] = problem
                else:
                    self._passed.add(node_id)
        return found
