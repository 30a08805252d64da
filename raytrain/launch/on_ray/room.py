"""Finds out how many workers fit, by asking Ray for their places. That also tells an autoscaler what is wanted."""

import contextlib
from dataclasses import dataclass
from typing import Literal

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group

from raytrain.launch.on_ray.answers import ANSWERS
from raytrain.launch.on_ray.needs import Needs
from raytrain.launch.on_ray.nodes import is_beyond_the_autoscaler, node_resources

_MOST_PENDING = 64  # Each is polled for as long as the run lasts.


@dataclass(frozen=True)
class Place:
    node_id: str
    group: PlacementGroup
    index: int


class Room:
    """The placement groups that hold places for workers, or wait for them."""

    needs: Needs

    def __init__(self) -> None:
        self._groups: list[PlacementGroup] = []
        self._avoided: set[str] = set()
        self._any_type: Literal["untried", "asking", "failed"] = "untried"
        """An autoscaler knows a node's accelerator type only if its group declares it. Otherwise it starts no node
        for a type, so it is asked for any GPU, until it brings one of another type."""

    @property
    def selector(self) -> dict[str, str]:
        return {"ray.io/node-id": f"!in({','.join(sorted(self._avoided))})"} if self._avoided else {}

    def ask_for(self, needs: Needs) -> None:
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
