"""Limits the saves that wait in host memory for an earlier one to be written, so that no step waits for the store."""

import os
from dataclasses import dataclass

import psutil

from raytrain.engine.distributed.group import Group
from raytrain.engine.runtime import host_memory
from raytrain.runs.saving import PartWriter, Serialize

_SHARE_OF_MEMORY = 0.1
_SHORT = 4  # This many may wait before any is dropped.


@dataclass(frozen=True)
class Save:
    """Describes a snapshot."""

    step: int
    size: int
    """The bytes that it takes on this rank."""
    is_permanent: bool
    needs: set[int]
    """The steps of the checkpoints that a resume from it needs, such as the best."""


class Backlog:
    """Queues saves with the writer, and drops those that newer ones have replaced. All ranks make the same calls.

    Rank 0 chooses what to drop, among the saves that it has not begun. So it never waits for a part that was dropped.
    """

    def __init__(self, writer: PartWriter | None, group: Group, keep: int) -> None:
        self._writer = writer
        self._group = group
        self._keep = keep
        self._saves: list[Save] = []
        self._capacity = 0
        """How many saves may wait on this rank."""

    @property
    def is_empty(self) -> bool:
        """Whether this rank has written every save."""
        return self._writer is None or not self._writer.is_saving

    def has_room(self, needs: set[int]) -> bool:
        """Returns whether `make_room` would return at once on this rank."""
        return self.is_empty or len(self._waiting()) - len(self._replaced(0, needs)) < self._capacity

    def make_room(self, needs: set[int]) -> None:
        """Frees memory for a save that `needs` these steps. It drops what that replaces, and else waits."""
        if self._group.any(self._is_full())[0]:
            self.drop_replaced(needs)
        while self._writer and self._is_full():
            with self._group.tracker.doing("storing"):
                self._writer.wait_for_one()

    def add(self, save: Save, serialize: Serialize) -> None:
        if self._writer:
            self._writer.save(save.step, serialize)
            self._saves = [*self._waiting(), save]
            self._capacity = _spare_memory() // max(1, save.size)
        self._drop(self._replaced(self._keep, set()) if len(self._waiting()) > _SHORT else [])

    def drop_replaced(self, needs: set[int]) -> None:
        """Drops all that a newer save, which `needs` these steps, can stand in for."""
        self._drop(self._replaced(0, needs))

    def _is_full(self) -> bool:
        return not self.is_empty and len(self._waiting()) >= self._capacity

    def _waiting(self) -> list[Save]:
        return [save for save in self._saves if self._writer and self._writer.is_waiting(save.step)]

    def _replaced(self, keep: int, needs: set[int]) -> list[int]:
        """Returns the steps, newest first, of the waiting saves that pruning would delete if it kept this many."""
        replaced = []
        for age, save in enumerate(reversed(self._waiting())):
            if age < keep or save.is_permanent or save.step in needs:
                needs = needs | save.needs
            else:
                replaced.append(save.step)
        return replaced

    def _drop(self, steps: list[int]) -> None:
        """The newest goes first, so that none can begin once a save that it needs is gone."""
        writer = self._writer
        dropped = [step for step in steps if writer and self._group.rank == 0 and writer.drop(step)]
        for step in self._group.broadcast_object(dropped):
            if writer:
                writer.drop(step)


def _spare_memory() -> int:
    """Returns the bytes of host memory that one rank's waiting saves may take."""
    spare = min(_SHARE_OF_MEMORY * host_memory(), psutil.virtual_memory().available / 2)
    return int(spare) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
