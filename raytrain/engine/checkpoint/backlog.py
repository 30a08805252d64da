"""Holds the saves that wait in host memory for an earlier one to be written, so that no step waits for the store."""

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
    """Is a snapshot that has not been written yet."""

    step: int
    serialize: Serialize
    size: int
    """The bytes that it takes on this rank."""
    is_permanent: bool
    needs: set[int]
    """The steps of the checkpoints that a resume from it needs, such as the best."""


class Backlog:
    """Hands saves to the writer in their order. Every rank has one, and all must make the same calls.

    They then hold and drop the same saves, which matters where each writes a part.
    """

    def __init__(self, writer: PartWriter | None, group: Group, keep: int) -> None:
        self._writer = writer
        self._group = group
        self._keep = keep
        self._waiting: list[Save] = []
        self._capacity = 0
        """How many saves may wait on this rank."""

    @property
    def is_writing(self) -> bool:
        return self._writer is not None and self._writer.is_saving

    @property
    def is_empty(self) -> bool:
        """Whether this rank has written every save."""
        return not self._waiting and not self.is_writing

    def has_room(self, needs: set[int]) -> bool:
        """Returns whether `make_room` would return at once on this rank."""
        return self._writer is None or self.is_empty or len(self._spared(0, needs)) < self._capacity

    def make_room(self, needs: set[int]) -> None:
        """Frees memory for a save that `needs` these steps. It drops what that replaces, and else waits."""
        if self._is_any_full():
            self.drop_replaced(needs)
            while self._is_any_full():
                self._wait()
                self.start_next()

    def add(self, save: Save) -> None:
        self._waiting.append(save)
        self._capacity = _spare_memory() // max(1, save.size)
        if len(self._waiting) > _SHORT:
            self._waiting = self._spared(self._keep, set())
        if not self._group.any(self.is_writing)[0]:
            self.start_next()

    def drop_replaced(self, needs: set[int]) -> None:
        """Drops all that a newer save, which `needs` these steps, can stand in for."""
        self._waiting = self._spared(0, needs)

    def start_next(self) -> None:
        if self._waiting:
            save = self._waiting.pop(0)
            if self._writer:
                self._writer.save(save.serialize)

    def drain(self) -> None:
        self._wait()
        while self._waiting:
            self.start_next()
            self._wait()

    def _wait(self) -> None:
        if self._writer:
            with self._group.tracker.doing("storing"):
                self._writer.wait()

    def _is_any_full(self) -> bool:
        is_full = self._writer is not None and not self.is_empty and len(self._waiting) >= self._capacity
        return self._group.any(is_full)[0]

    def _spared(self, keep: int, needs: set[int]) -> list[Save]:
        """Returns the waiting saves that pruning would leave, if it kept this many of the newest."""
        spared = []
        for age, save in enumerate(reversed(self._waiting)):
            if age < keep or save.is_permanent or save.step in needs:
                spared.append(save)
                needs = needs | save.needs
        return spared[::-1]


def _spare_memory() -> int:
    """Returns the bytes of host memory that one rank's waiting saves may take."""
    spare = min(_SHARE_OF_MEMORY * host_memory(), psutil.virtual_memory().available / 2)
    return int(spare) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
