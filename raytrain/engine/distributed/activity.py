"""What a worker is doing, for whoever watches it: whether it is alive, and how fast it is."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Literal

import torch

Activity = Literal["working", "storing", "waiting"]


class ActivityTracker:
    """The training thread writes it, and any thread may read it."""

    def __init__(self, device: torch.device) -> None:
        self.step: int | None = None
        """None until the loop has begun."""
        self.beats = 0
        self.activity: Activity = "waiting"
        self.begin: Callable[[str], None] = lambda _: None
        """Called as each part of a step begins. A profile listens here."""
        self._on_gpu = device.type == "cuda"
        self._seconds, self._slices = 0.0, 0
        self._events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @contextlib.contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        """Marks what needs no other worker. When all stand still, the one that is working holds up the rest."""
        self.activity = activity
        try:
            yield
        finally:
            self.activity, self.beats = "waiting", self.beats + 1

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        start = time.perf_counter()
        with self.doing("working"):
            yield
        self._seconds += time.perf_counter() - start

    @contextlib.contextmanager
    def computing(self, timed: bool) -> Iterator[None]:
        """A slice's forward pass. The backward pass is not timed, since it includes the wait for the others."""
        self._slices += timed
        if timed and not self._on_gpu:
            with self.reading():
                yield
            return
        first = _mark() if timed else None
        with self.doing("working"):
            yield
        if first:
            self._events.append((first, _mark()))

    def take_pace(self) -> tuple[float, int]:
        """The seconds of this worker's own work, and the slices in them, since the last call."""
        if self._events:
            self._events[-1][1].synchronize()
        pace = self._seconds + sum(first.elapsed_time(last) for first, last in self._events) / 1000, self._slices
        self._seconds, self._slices, self._events = 0.0, 0, []
        return pace


def _mark() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
