"""Captures work on a GPU as a CUDA graph, with a branch and a random generator for each slice."""

import contextlib
import functools
import gc
import random
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch

from raytrain.collector import collector_paused

_MAX_LEAD = 4


class CudaGraphs:
    """Makes graphs that share their working memory, and so must never run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._in_flight: deque[torch.cuda.Event] = deque()

    @staticmethod
    def run_on(device: torch.device) -> bool:
        return device.type == "cuda"

    def spare_bytes(self) -> tuple[int, int]:
        """Returns the memory that this process could still take, and that which its eager steps have worked in."""
        free, total = torch.cuda.mem_get_info(self._device)
        reserved = torch.cuda.memory_reserved(self._device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self._device))
        return min(free, allowed - reserved), reserved - torch.cuda.memory_allocated(self._device)

    def host_generators(self) -> tuple[object, ...]:
        """Returns the state of the generators that a replay would not draw from again."""
        _, words, position, *_ = np.random.get_state()
        return random.getstate(), np.asarray(words).tobytes(), position, torch.get_rng_state().numpy().tobytes()

    def tidy_up(self) -> None:
        """Frees what the eager steps have left, before a capture.

        Their working memory would lie idle. And the compiler's garbage holds nodes of autograd that belong to the
        default stream, which a capture must not touch.
        """
        gc.collect()
        torch.cuda.empty_cache()

    def new(self, slices: Iterable[int]) -> "CudaGraph":
        return CudaGraph(self._device, self._pool, slices)

    def limit_lead(self) -> None:
        """Keeps the host within a few updates of the GPU, which always has work left. A stop then comes promptly."""
        self._in_flight.append(torch.cuda.current_stream(self._device).record_event())
        if len(self._in_flight) > _MAX_LEAD:
            self._in_flight.popleft().synchronize()


class CudaGraph:
    """Records kernels without running them, and then launches them all with one call."""

    def __init__(self, device: torch.device, pool: torch.cuda._POOL_HANDLE, slices: Iterable[int]) -> None:
        self._device = device
        self._pool = pool
        self._graph = torch.cuda.CUDAGraph()
        self._default = torch.cuda.default_generators[torch.cuda.current_device()]
        self._generators = {index: self._default.clone_state() for index in slices}
        self._trunk = _stream(device, 0)
        self._branches: list[torch.cuda.Stream] = []

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Records the block. A read of a value raises before it reaches CUDA, where it would spoil the stream."""
        outside = torch.cuda.current_stream(self._device)
        with contextlib.ExitStack() as undo:
            undo.enter_context(warnings.catch_warnings(action="ignore"))
            undo.enter_context(collector_paused())  # It might free an old graph, which CUDA forbids during a capture.
            # A capture that fails leaves its generator unusable, so the process's own stays out of it.
            undo.callback(self._default.graphsafe_set_state, self._default.graphsafe_get_state())
            self._default.graphsafe_set_state(self._default.clone_state())
            for generator in self._generators.values():
                self._graph.register_generator_state(generator)
            self._trunk.wait_stream(outside)
            undo.callback(outside.wait_stream, self._trunk)
            undo.enter_context(torch.cuda.stream(self._trunk))
            self._graph.capture_begin(self._pool, capture_error_mode="thread_local")
            undo.callback(self._graph.capture_end)
            undo.callback(self.join)
            undo.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("error")
            yield

    @contextlib.contextmanager
    def branch(self, index: int) -> Iterator[None]:
        """Records a slice, which will run beside the others since the last `join`."""
        stream = _stream(self._device, 1 + len(self._branches))
        stream.wait_stream(self._trunk)
        self._branches.append(stream)
        self._default.graphsafe_set_state(self._generators[index])
        with torch.cuda.stream(stream):
            yield

    def join(self) -> None:
        while self._branches:
            self._trunk.wait_stream(self._branches.pop())

    def replay(self, seeds: Mapping[int, int]) -> None:
        """Each slice draws the numbers that it would draw eagerly after this seed."""
        for index, generator in self._generators.items():
            generator.manual_seed(seeds[index])
        self._graph.replay()


@functools.cache
def _stream(device: torch.device, _: int) -> torch.cuda.Stream:
    """Streams are reused, since cuBLAS keeps a workspace for each, and the allocator keeps their memory apart."""
    return torch.cuda.Stream(device)
