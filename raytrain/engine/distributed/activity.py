"""Tracks what a worker is doing, so that a hung or slow one can be found."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Literal

import torch

Activity = Literal["working", "storing", "waiting"]


class ActivityTracker:
    """Holds this worker's step, activity and speed. The training thread writes it, and any thread may read it."""

    def __init__(self, device: torch.device) -> None:
        self.step: int | None = None
        """None until the loop has begun."""
        self.beats = 0
        """Counts finished activities. It stands still while the worker hangs."""
        self.activity: Activity = "waiting"
        self.begin: Callable[[str], None] = lambda _: None
        """Called with the name of each section of a step as it begins. The profiler replaces it."""
        self._on_gpu = device.type == "cuda"
        self._seconds = 0.0
        self._slices = 0
        self._events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @contextlib.contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        """Marks a block that needs no other worker. When all stand still, the one in such a block holds up the rest."""
        self.activity = activity
        try:
            yield
        finally:
            self.activity = "waiting"
            self.beat()

    def beat(self) -> None:
        self.beats += 1

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a wait for the other workers in the midst of some work."""
        before = self.activity
        with self.doing("waiting"):
            yield
        self.activity = before

    @contextlib.contextmanager
    def timed_work(self) -> Iterator[None]:
        """Marks a block as work, and times it on the host's clock."""
        start = time.perf_counter()
        with self.doing("working"):
            yield
        self._seconds += time.perf_counter() - start

    @contextlib.contextmanager
    def timed_forward(self, slices: int = 1) -> Iterator[None]:
        """Times a forward pass or a replay. An eager backward pass is left out, since it waits for other ranks."""
        self._slices += slices
        if self._on_gpu:
            start = _record_event()
            with self.doing("working"):
                yield
            self._events.append((start, _record_event()))
        else:
            with self.timed_work():
                yield

    def pop_timing(self) -> tuple[float, int]:
        """Returns the seconds of timed work, and the number of slices in them, since the last call."""
        if self._events:
            self._events[-1][1].synchronize()
        gpu_seconds = sum(start.elapsed_time(end) for start, end in self._events) / 1000
        timing = self._seconds + gpu_seconds, self._slices
        self._seconds = 0.0
        self._slices = 0
        self._events = []
        return timing


def _record_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
