"""Starts each group of workers, from the last group's standbys where they fit, and breaks off a start that hangs.

A standby holds no resources. Ray cannot move an actor into a placement group, so the group's bundle holds them for it.
"""

import contextlib
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.train.v2._internal.execution.worker_group import Worker, WorkerGroup
from ray.train.v2._internal.util import bundle_to_remote_args
from ray.util.placement_group import PlacementGroup, placement_group_table
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raytrain.launch.on_ray.coordinator import StartingWorker
from raytrain.launch.on_ray.ray_train.worker_actor import Predecessor, RayTrainWorker
from raytrain.periodic import Periodic

_ANSWER_SECONDS = 2
_IMPORT_SECONDS = 20  # A standby that needs longer may be frozen, and a new process takes its place.


class Place(NamedTuple):
    """Where a worker runs. A standby fits only its own place, since CUDA reads once which GPUs are visible."""

    node_id: str
    gpu_ids: tuple[str, ...]
    visible_gpu_ids: frozenset[str]


@dataclass(eq=False)
class Standby:
    """A process that waits to take a worker's place."""

    place: Place
    actor: Any
    warmed: Any
    """The result of its imports."""


class WorkerGroups:
    """Stands in for the class of the controller's worker groups, and keeps the standbys from one group to the next."""

    def __init__(self, coordinator: Any) -> None:
        self._coordinator = coordinator
        self._standbys: list[Standby] = []
        self._without_standbys: DirectedWorkerGroup | None = None

    def create(self, **arguments: Any) -> WorkerGroup:
        group = DirectedWorkerGroup(self._coordinator, self._standbys, **arguments)
        group.start()
        self._without_standbys = group
        return group

    def start_standbys(self) -> None:
        """Starts one beside each worker of the running group, once."""
        if group := self._without_standbys:
            with contextlib.suppress(ray.exceptions.RayError):
                self._standbys += group.start_standbys()
                self._without_standbys = None


class DirectedWorkerGroup(WorkerGroup):
    """A group whose workers inherit the controller's runtime environment, and whose start the driver can abort."""

    def __init__(self, coordinator: Any, standbys: list[Standby], **arguments: Any) -> None:
        """It takes the standbys that it uses out of the list, and ends the rest."""
        super().__init__(**arguments)
        self._coordinator = coordinator
        self._standbys = standbys
        self._actors: list[Any] = []

    def start(self) -> None:
        watcher = Periodic("start", 0.25, self._kill_actors_if_unwanted).start()
        try:
            self._start()  # type: ignore[no-untyped-call]
        except Exception:
            self._kill_actors()
            raise
        finally:
            watcher.close()

    def start_standbys(self) -> list[Standby]:
        workers = self.get_workers()
        job = (self._train_run_context.train_loop_config or {})["job"]
        asked = [worker.actor.describe.remote(job) for worker in workers]
        predecessors: list[Predecessor] = ray.get(asked, timeout=_ANSWER_SECONDS)
        places = _places([each.metadata.node_id for each in workers], [each.metadata.gpu_ids for each in workers])
        standbys = []
        for place, predecessor in zip(places, predecessors, strict=True):
            beside_it: dict[str, Any] = {"label_selector": {"ray.io/node-id": place.node_id}, "num_cpus": 0}
            remote: Any = ray.remote(runtime_env={"env_vars": predecessor.variables}, **beside_it)
            actor = remote(RayTrainWorker).remote(is_standby=True)
            warmed = actor.stand_by.options(name="Standby").remote(predecessor, list(place.gpu_ids))
            standbys.append(Standby(place, actor, warmed))
        return standbys

    def _create_workers(  # type: ignore[override]
        self, num_workers: int, placement_group: PlacementGroup, resources_per_worker: dict[str, float], **_: Any
    ) -> list[Worker]:
        bundles = range(num_workers)
        by_bundle = placement_group_table(placement_group)["bundles_to_node_id"]
        node_ids = [by_bundle[bundle] for bundle in bundles]
        group = ray.get(self._coordinator.command.remote()).group
        requested = [StartingWorker(group, bundle, node_ids[bundle]) for bundle in bundles]
        ray.get(self._coordinator.from_starting_workers.remote(*requested))

        def in_bundle(bundle: int, actor_class: type) -> Any:
            strategy = PlacementGroupSchedulingStrategy(placement_group, bundle)
            remote: Any = ray.remote(scheduling_strategy=strategy, **bundle_to_remote_args(resources_per_worker))
            actor = remote(actor_class).remote()
            self._actors.append(actor)
            return actor

        gpu_ids: list[Any] = [[]] * num_workers
        if self._standbys and "GPU" in resources_per_worker:
            gpu_ids = _gpus_of([in_bundle(bundle, _gpu_probe_class()) for bundle in bundles])
        places = _places(node_ids, gpu_ids)
        actors = [self._take_standby(places[bundle]) or in_bundle(bundle, RayTrainWorker) for bundle in bundles]
        while self._standbys:
            ray.kill(self._standbys.pop().actor)
        ray.get([actor.begin.remote(self._coordinator, each) for actor, each in zip(actors, requested, strict=True)])
        metadata = ray.get([actor.get_metadata.remote() for actor in actors])
        workers = [
            Worker(actors[each], metadata[each], resources_per_worker, placement_group_bundle_index=each)
            for each in bundles
        ]
        return self._assign_worker_ranks(workers)

    def _take_standby(self, place: Place) -> Any:
        """Returns the actor of a standby in that place, if one has finished its imports and still answers."""
        for standby in [each for each in self._standbys if each.place == place]:
            self._standbys.remove(standby)
            self._actors.append(standby.actor)
            with contextlib.suppress(ray.exceptions.RayError):
                ray.get(standby.warmed, timeout=_IMPORT_SECONDS)
                ray.get(standby.actor.get_metadata.options(name="Standby").remote(), timeout=_ANSWER_SECONDS)
                return standby.actor
            ray.kill(standby.actor)
        return None

    def _kill_actors_if_unwanted(self) -> None:
        """The start waits for every worker, with no time limit. Only their end breaks it off."""
        with contextlib.suppress(ray.exceptions.RayError):
            if ray.get(self._coordinator.command.remote()).action not in ("abort", "end"):
                return
        self._kill_actors()

    def _kill_actors(self) -> None:
        for actor in list(self._actors):
            ray.kill(actor)


def kill_workers(workers: list[Worker]) -> None:
    """Ray would first wait 5 s for a worker that is frozen or lost. None has anything left to do."""
    for worker in workers:
        ray.kill(worker.actor)


def _places(node_ids: list[str], gpu_ids: list[list[Any]]) -> list[Place]:
    own = [tuple(map(str, ids)) for ids in gpu_ids]
    visible: dict[str, frozenset[str]] = defaultdict(frozenset)
    for node_id, ids in zip(node_ids, own, strict=True):
        visible[node_id] |= set(ids)
    return [Place(node_id, ids, visible[node_id]) for node_id, ids in zip(node_ids, own, strict=True)]


def _gpu_probe_class() -> type:
    class GpuProbe:
        """Finds out which GPU a bundle has. Being local, it is pickled by value, and needs no import but Ray."""

        def gpu_ids(self) -> Any:
            return ray.get_gpu_ids()

    return GpuProbe


def _gpus_of(probes: list[Any]) -> list[Any]:
    gpu_ids: list[Any] = ray.get([probe.gpu_ids.remote() for probe in probes])
    for probe in probes:
        ray.kill(probe)
    return gpu_ids
