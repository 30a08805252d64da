"""Finds out how many workers fit, by asking Ray for their places. That also tells an autoscaler what is wanted."""

import contextlib
from dataclasses import dataclass

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group

from raytrain.launch.on_ray.needs import Needs


@dataclass(frozen=True)
class Place:
    node_id: str
    group: PlacementGroup
    index: int


class Room:
    def __init__(self, needs: Needs) -> None:
        self._needs = needs
        self._groups: list[PlacementGroup] = []
        self._avoided: set[str] = set()

    @property
    def selector(self) -> dict[str, str]:
        return {"ray.io/node-id": f"!in({','.join(sorted(self._avoided))})"} if self._avoided else {}

    def avoid(self, node_id: str) -> None:
        self._avoided.add(node_id)
        self.release()

    def admit(self, node_id: str) -> None:
        self._avoided.discard(node_id)
        self.release()

    def places(self, running: int = 0) -> list[Place]:
        """The places held for workers beyond those that are running. The first call asks for them."""
        cluster = self._needs.cluster
        # The fewest are asked for as one, or two jobs could each hold half of what both need.
        if not running and not self._groups:
            self._ask(cluster.min_workers)
        if not running and not self._held(self._groups[0]):
            return []
        for _ in range(cluster.max_workers - running - sum(group.bundle_count for group in self._groups)):
            self._ask(1)
        return [place for group in self._groups for place in self._held(group)]

    def release(self) -> None:
        groups, self._groups = self._groups, []
        for group in groups if ray.is_initialized() else ():
            with contextlib.suppress(ray.exceptions.RayError):
                remove_placement_group(group)

    def _ask(self, count: int) -> None:
        selectors = [self.selector] * count if self.selector else None
        self._groups.append(placement_group([self._needs.bundle] * count, bundle_label_selector=selectors))

    def _held(self, group: PlacementGroup) -> list[Place]:
        table = placement_group_table(group)
        nodes = table["bundles_to_node_id"] if table.get("state") == "CREATED" else {}
        return [Place(node_id, group, index) for index, node_id in nodes.items()]
