"""How many more workers could start now: the room that Ray grants, on nodes that answer and pass the checks."""

import contextlib
import time
from collections.abc import Callable
from typing import Literal

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group

from raytrain.errors import InputError
from raytrain.launch.on_ray.answers import ANSWERS
from raytrain.launch.on_ray.checking import NodeChecks, Place
from raytrain.launch.on_ray.nodes import (
    WorkerResources,
    gone,
    is_beyond_the_autoscaler,
    live_nodes,
    node_names,
    node_resources,
)

_MOST_PENDING = 64  # Each is polled for as long as the run lasts.


class Reservations:
    """The placement groups that hold places for workers, or wait for them."""

    needs: WorkerResources

    def __init__(self) -> None:
        self._groups: list[PlacementGroup] = []
        self._avoided: set[str] = set()
        self._any_type: Literal["untried", "asking", "failed"] = "untried"
        """An autoscaler knows a node's accelerator type only if its group declares it. Otherwise it starts no node
        for a type, so it is asked for any GPU, until it brings one of another type."""

    @property
    def selector(self) -> dict[str, str]:
        return {"ray.io/node-id": f"!in({','.join(sorted(self._avoided))})"} if self._avoided else {}

    def ask_for(self, needs: WorkerResources) -> None:
        if self._groups and (needs.bundle, needs.fewest) != (self.needs.bundle, self.needs.fewest):
            self.release()
        self.needs = needs

    def avoid(self, node_id: str) -> None:
        self._avoided.add(node_id)
        self.release()

    def admit(self, node_id: str) -> None:
        self._avoided.discard(node_id)
        self.release()

    @ANSWERS.awaited
    def holds_fewest(self) -> bool:
        """The fewest are asked for as one, or two jobs could each hold half of what both need."""
        if not self._groups:
            self._ask(self.needs.fewest)
        if places := self._held(self._groups[0]):
            return self._are_of_the_type(places)
        may_try_any_type = self.needs.cluster.accelerator_type and self._any_type == "untried"
        if may_try_any_type and is_beyond_the_autoscaler(self._groups[0].id.hex()):
            self._any_type = "asking"
            self.release()
        return False

    @ANSWERS.awaited
    def places(self, running: int = 0) -> list[Place]:
        """The places held for workers beyond those that are running. The first call asks for them."""
        if not running and not self.holds_fewest():
            return []
        places = [place for group in self._groups for place in self._held(group)]
        wanted = min(self.needs.most - running, len(places) + _MOST_PENDING)
        for _ in range(wanted - sum(group.bundle_count for group in self._groups)):
            self._ask(1)
        return places if self._are_of_the_type(places) else []

    def release(self) -> None:
        groups, self._groups = self._groups, []
        for group in groups if ray.is_initialized() else ():
            with contextlib.suppress(ray.exceptions.RayError):
                ANSWERS.awaited(remove_placement_group)(group)

    def _ask(self, count: int) -> None:
        bundle = self.needs.bundle_of_any_type if self._any_type == "asking" else self.needs.bundle
        selectors = [self.selector] * count if self.selector else None
        self._groups.append(placement_group([bundle] * count, bundle_label_selector=selectors))

    def _held(self, group: PlacementGroup) -> list[Place]:
        table = placement_group_table(group)
        nodes = table["bundles_to_node_id"] if table.get("state") == "CREATED" else {}
        return [Place(node_id, group, index) for index, node_id in nodes.items()]

    def _are_of_the_type(self, places: list[Place]) -> bool:
        """If they are not, they are given back."""
        if self._any_type != "asking" or not places:
            return True
        nodes = node_resources()
        if all(self.needs.fit_on([nodes[place.node_id]]) for place in places if place.node_id in nodes):
            return True
        self._any_type = "failed"
        self.release()
        return False


# Places are granted one by one, and nodes often come several at a time.
_SETTLE_SECONDS, _SETTLE_SECONDS_TO_GROW = 0.5, 3.0
# The places of workers that have just left come free late on a busy node.
_SETTLE_SECONDS_AFTER_GROWING = 15.0
_SECONDS_BETWEEN_CALLS_ON_LOST = 5.0


class Capacity:
    def __init__(self, room: Reservations, checks: NodeChecks, most: int, warn: Callable[[str], None]) -> None:
        self._room, self._checks, self._most, self._warn = room, checks, most, warn
        self.held = 0
        """Places that are granted, checked or not."""
        self._held_since = self._next_call = 0.0
        self._lost: set[str] = set()
        self._has_trained = False
        self._growing_to = 0

    def count(self, running: int) -> int:
        """0 until no more are coming and their nodes have passed. It never waits for either."""
        self._admit_nodes_that_answer()
        places = self._room.places(running)
        for node_id, problem in self._checks.problems(places, patient=self._has_trained).items():
            message = f"The node {node_names()[node_id]} {problem}"
            if not self._has_trained:
                raise InputError(message)
            self._warn(f"{message} The run goes on without it.")
            self._room.avoid(node_id)
            places = []
        if len(places) != self.held:
            self.held, self._held_since = len(places), time.monotonic()
        settled = time.monotonic() - self._held_since > self._settle_seconds(running)
        complete = settled or running + len(places) == self._most
        if not (places and complete and self._checks.have_passed(places)):
            return 0
        self._growing_to = running + len(places) if running else 0
        return len(places)

    def hand_over(self) -> dict[str, str]:
        """Frees the places for Ray Train to take. Returns the label selector that keeps it off the avoided nodes."""
        self._room.release()
        self.held, self._has_trained = 0, True
        return self._room.selector

    def lost_among(self, nodes: dict[str, str]) -> list[str]:
        """The names of those that no longer answer. They are avoided until they do."""
        lost = {node_id: name for node_id, name in nodes.items() if gone(node_id)}
        for node_id in lost:
            self._room.avoid(node_id)
        self._lost.update(lost)
        self._next_call = time.monotonic() + _SECONDS_BETWEEN_CALLS_ON_LOST
        return sorted(lost.values())

    def _settle_seconds(self, running: int) -> float:
        if running:
            return _SETTLE_SECONDS_TO_GROW
        return _SETTLE_SECONDS_AFTER_GROWING if self.held < self._growing_to else _SETTLE_SECONDS

    def _admit_nodes_that_answer(self) -> None:
        if self._lost and time.monotonic() > self._next_call:
            self._lost &= live_nodes()
            for node_id in [node_id for node_id in self._lost if not gone(node_id)]:
                self._lost.remove(node_id)
                self._room.admit(node_id)
            self._next_call = time.monotonic() + _SECONDS_BETWEEN_CALLS_ON_LOST
