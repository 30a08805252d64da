"""How many more workers could start now: the room that Ray grants, on nodes that answer and pass the checks."""

import time
from collections.abc import Callable

from raytrain.errors import InputError
from raytrain.launch.on_ray.checking import NodeChecks
from raytrain.launch.on_ray.nodes import gone, live_nodes, node_names
from raytrain.launch.on_ray.room import Room

# Places are granted one by one, and nodes often come several at a time.
_SETTLE_SECONDS, _SETTLE_SECONDS_TO_GROW = 0.5, 3.0
# The places of workers that have just left come free late on a busy node.
_SETTLE_SECONDS_AFTER_GROWING = 15.0
_SECONDS_BETWEEN_CALLS_ON_LOST = 5.0


class Vacancies:
    def __init__(self, room: Room, checks: NodeChecks, most: int, warn: Callable[[str], None]) -> None:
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
