"""Finds out how many workers could start now, by reserving their resources in placement groups.

A group that stays pending is demand for the autoscaler. The driver frees the granted ones for Ray Train to take.
"""

import contextlib
import time
from collections.abc import Callable, Collection
from typing import Literal

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group

from raytrain.errors import InputError
from raytrain.launch.on_ray.internals import is_infeasible
from raytrain.launch.on_ray.node_checks import Bundle, NodeChecks
from raytrain.launch.on_ray.nodes import WorkerResources, live_nodes, node_name, node_resources, unreachable
from raytrain.launch.on_ray.timeouts import RAY_CALLS
from raytrain.periodic import ticks

QUIET_WAIT_SECONDS = 2
"""A wait for capacity is announced only once it has lasted this long."""
_MAX_PENDING = 64  # Each is polled for as long as the run lasts.
# Bundles are granted one by one, and nodes often come several at a time.
_SETTLE_SECONDS = 0.5
_SETTLE_SECONDS_TO_GROW = 3.0
# The resources of workers that have just left come free late on a busy node.
_SETTLE_SECONDS_BELOW_EXPECTED = 15.0
_LOST_NODE_RETRY_SECONDS = 5.0


class Reservations:
    """The placement groups that hold a bundle for each worker, or wait for one."""

    resources: WorkerResources

    def __init__(self) -> None:
        self._groups: list[PlacementGroup] = []
        self._excluded: set[str] = set()
        self._any_type: Literal["untried", "requested", "failed"] = "untried"
        """An autoscaler knows a node's accelerator type only if its group declares it. Otherwise it starts no node
        for a type, so it is asked for any GPU, until it brings one of another type."""

    @property
    def label_selector(self) -> dict[str, str]:
        """Keeps work off the excluded nodes."""
        return {"ray.io/node-id": f"!in({','.join(sorted(self._excluded))})"} if self._excluded else {}

    def request(self, resources: WorkerResources) -> None:
        """Sets what to reserve from now on."""
        if self._groups and (
            resources.bundle != self.resources.bundle or resources.min_workers != self.resources.min_workers
        ):
            self.release()
        self.resources = resources

    def exclude(self, node_id: str) -> None:
        self._excluded.add(node_id)
        self.release()

    def include(self, node_id: str) -> None:
        self._excluded.discard(node_id)
        self.release()

    @RAY_CALLS.with_timeout
    def holds_minimum(self) -> bool:
        """Returns whether the bundles for `min_workers` have been granted. The first call asks for them."""
        if not self._groups:
            self._add_group(self.resources.min_workers)  # As one, or two jobs could each hold half of what both need.
        if bundles := self._granted_in(self._groups[0]):
            return self._check_type(bundles)
        may_try_any_type = self.resources.cluster.accelerator_type and self._any_type == "untried"
        if may_try_any_type and is_infeasible(self._groups[0].id.hex()):
            self._any_type = "requested"
            self.release()
        return False

    @RAY_CALLS.with_timeout
    def granted(self, running: int) -> list[Bundle]:
        """Returns the bundles that are held for workers beyond the `running` ones, and asks for the rest."""
        if not running and not self.holds_minimum():
            return []
        bundles = [bundle for group in self._groups for bundle in self._granted_in(group)]
        wanted = min(self.resources.max_workers - running, len(bundles) + _MAX_PENDING)
        for _ in range(wanted - sum(group.bundle_count for group in self._groups)):
            self._add_group(1)
        return bundles if self._check_type(bundles) else []

    def release(self) -> None:
        groups = self._groups
        self._groups = []
        if ray.is_initialized():
            for group in groups:
                with contextlib.suppress(ray.exceptions.RayError):
                    RAY_CALLS.with_timeout(remove_placement_group)(group)

    def wait_until(
        self,
        is_ready: Callable[[], bool],
        timeout: float,
        announce: Callable[[], None],
        is_pending: Callable[[], bool] = lambda: True,
    ) -> None:
        """Polls `is_ready`. While the bundles are pending, it announces a long wait, and raises after `timeout`."""
        for waited in ticks(0.1):
            if is_ready():
                return
            if is_pending():
                if waited > QUIET_WAIT_SECONDS:
                    announce()
                if waited > timeout:
                    raise self.resources.timeout_error()

    def _add_group(self, workers: int) -> None:
        bundle = self.resources.bundle_of_any_type if self._any_type == "requested" else self.resources.bundle
        selectors = [self.label_selector] * workers if self._excluded else None
        self._groups.append(placement_group([bundle] * workers, bundle_label_selector=selectors))

    def _granted_in(self, group: PlacementGroup) -> list[Bundle]:
        table = placement_group_table(group)
        if table.get("state") != "CREATED":
            return []
        return [Bundle(node_id, group, index) for index, node_id in table["bundles_to_node_id"].items()]

    def _check_type(self, bundles: list[Bundle]) -> bool:
        """Returns whether the bundles' nodes have the right type of accelerator, and releases them if not."""
        if self._any_type != "requested" or not bundles:
            return True
        nodes = node_resources()
        if all(self.resources.capacity_of([nodes[bundle.node_id]]) for bundle in bundles if bundle.node_id in nodes):
            return True
        self._any_type = "failed"
        self.release()
        return False


class Capacity:
    """Counts the reserved bundles that workers can use: those on nodes that are reachable and pass their checks."""

    def __init__(self, reservations: Reservations, checks: NodeChecks, warn: Callable[[str], None]) -> None:
        self.reservations = reservations
        self.granted = 0
        """How many bundles are held, checked or not."""
        self._checks = checks
        self._warn = warn
        self._granted_at = 0.0
        self._lost: set[str] = set()
        self._retry_lost_at = 0.0
        self._has_trained = False
        self._expected = 0
        """How many workers the next group should have room for, once the last one's resources are free."""

    def count(self, running: int) -> int:
        """Returns how many more workers can start: 0 until no more bundles are coming and their nodes have passed."""
        self._retry_lost_nodes()
        bundles = self.reservations.granted(running)
        for node_id, problem in self._checks.poll(bundles, retry_storage=self._has_trained).items():
            message = f"The node {node_name(node_id)} {problem}"
            if not self._has_trained:
                raise InputError(message)
            self._warn(f"{message} The run goes on without it.")
            self.reservations.exclude(node_id)
            bundles = []
        if len(bundles) != self.granted:
            self.granted = len(bundles)
            self._granted_at = time.monotonic()
        has_settled = time.monotonic() - self._granted_at > self._settle_seconds(running)
        is_full = running + self.granted == self.reservations.resources.max_workers
        if not (bundles and (has_settled or is_full) and self._checks.have_passed(bundles)):
            return 0
        self._expected = running + self.granted if running else 0
        return self.granted

    def expect_again(self, node_ids: list[str], leaving: Collection[str]) -> None:
        """Takes the node of each worker that has ended. Its room is waited for, unless that node is lost or leaving."""
        gone = sum(node_id in self._lost or node_id in leaving for node_id in node_ids)
        self._expected = max(self._expected, len(node_ids)) - gone

    def release(self) -> None:
        """Frees the bundles for Ray Train to take."""
        self.reservations.release()
        self.granted = 0
        self._has_trained = True

    def exclude_lost(self, node_ids: Collection[str]) -> set[str]:
        """Excludes those of the nodes that are unreachable until they come back, and returns them."""
        for node_id in unreachable(set(node_ids) - self._lost):
            self._lost.add(node_id)
            self.reservations.exclude(node_id)
        self._retry_lost_at = time.monotonic() + _LOST_NODE_RETRY_SECONDS
        return self._lost.intersection(node_ids)

    def _settle_seconds(self, running: int) -> float:
        if running:
            return _SETTLE_SECONDS_TO_GROW
        return _SETTLE_SECONDS_BELOW_EXPECTED if self.granted < self._expected else _SETTLE_SECONDS

    def _retry_lost_nodes(self) -> None:
        if self._lost and time.monotonic() > self._retry_lost_at:
            self._lost.intersection_update(live_nodes())
            for node_id in self._lost - unreachable(self._lost):
                self._lost.remove(node_id)
                self.reservations.include(node_id)
            self._retry_lost_at = time.monotonic() + _LOST_NODE_RETRY_SECONDS
