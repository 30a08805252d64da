"""Runs the parts of an update, at first eagerly, and then by replaying what they did.

A replay skips a part's Python. So the part reads only tensors that stay in place, its caller names all else that it
depends on in a key, and its result is the same object each time, with new values in its tensors.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves

from raytrain.config.settings import Config
from raytrain.engine.distributed.group import Group
from raytrain.engine.runtime import is_out_of_memory
from raytrain.engine.step.capturable import NO_GPU, obstacle, refusal
from raytrain.engine.step.graphs import CudaGraph, CudaGraphs
from raytrain.engine.step.snapshot import MutableState
from raytrain.engine.step.transfer import on_device, overwrite

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
Slices = dict[int, Any]

WARM_UP = 2
"""A key's first runs are eager. They create all that later ones change in place, such as an optimizer's state."""
MAX_GRAPHS = 256
_MAX_KEYS = 10_000
_MAX_WAVE = 4
_MAX_EXCHANGED_BYTES = 256 << 20
_FREE_CHANGES = 10
_UPDATES_PER_CHANGE = 50
_NO_MEMORY = "the GPU has too little memory to spare"


class _Recording(NamedTuple):
    """Holds a graph, the tensors that it reads its rows from, and what it returns."""

    graph: CudaGraph
    columns: list[Tensor]
    result: Any


class Replayer:
    """Holds one phase's graphs, and the tensors that pass from one to the next. When it is off, it only calls."""

    def __init__(self, config: Config, state: MutableState, group: Group, trained: list[Tensor]) -> None:
        self.is_active = False
        """It becomes so after the first update, which shows how much memory a graph would take."""
        self.reason: str | None = None
        """Why the steps are eager, on a GPU where the settings would allow graphs."""
        self._config = config
        self._state = state
        self._group = group
        self._gradient_bytes = sum(each.numel() * each.itemsize for each in trained if each.requires_grad)
        self._is_required = config.train.cuda_graphs is True
        self._is_wanted = config.train.cuda_graphs is not False
        self._updates = 0
        self._changes = 0
        self._wave = 1
        self._conditions: list[Any] = []
        self._graph: CudaGraph | None = None
        self._kept: dict[Hashable, Tensor] = {}
        self._seen: Counter[Hashable] = Counter()
        self._recordings: dict[Hashable, _Recording] = {}
        self._is_full = False
        self._slices_key: Hashable = None
        """That of this update's slices, if they can be replayed."""
        if not CudaGraphs.run_on(group.device):
            self.give_up(NO_GPU)
            self.reason = None
        elif self._is_wanted and (reason := obstacle(config, state)):
            self.give_up(reason)
        elif not self._is_required and group.world_size > 1 and self._gradient_bytes > _MAX_EXCHANGED_BYTES:
            self.give_up("gradients this large are better sent during the backward pass")

    @property
    def is_capturing(self) -> bool:
        return self._graph is not None

    def begin_update(self) -> None:
        """Drops the graphs if something that they have frozen has changed, as when a layer has thawed."""
        self._updates += 1
        self._slices_key = None
        if self._is_wanted and self._updates == 2:
            self._activate()
        if not self.is_active:
            return
        self._graphs.limit_lead()
        if (conditions := self._state.conditions()) != self._conditions:
            self._conditions = conditions
            self._changes += 1
            self._forget()
            if self._changes > _FREE_CHANGES + self._updates / _UPDATES_PER_CHANGE:
                self.give_up("an attribute of the task or its model keeps changing, and is not a buffer")

    def run_slices(self, key: Hashable, part: Callable[[Slices], T], slices: Slices, seeds: Mapping[int, int]) -> T:
        """Calls `part(slices)`, or replays it on their values."""
        if not self.is_active or not slices:
            return part(slices)
        columns, structure = tree_flatten(slices)
        if not all(map(_is_numeric, columns)):
            self.give_up("a slice holds more than tensors in dicts, lists and tuples")
            return part(slices)
        self._slices_key = key, structure, tuple((column.shape, column.dtype) for column in columns)
        if not (recording := self._recording(self._slices_key, part, slices, self._is_due(self._slices_key))):
            return part(slices)
        self._group.tracker.begin("data")
        for target, column in zip(recording.columns, columns, strict=True):
            overwrite(target, column)
        self._group.tracker.begin("replay")
        with self._group.tracker.timed_forward(len(slices)):
            recording.graph.replay(seeds)
        result: T = recording.result
        return result

    def run_after(self, key: Hashable, part: Callable[[], T]) -> T:
        """Calls a `part` that reads the result of `run_slices`. It is replayed only if that was."""
        if not self.is_active or self._slices_key is None:
            return part()
        key = self._slices_key, key
        is_due = self._is_due(key) and self._slices_key in self._recordings
        if not (recording := self._recording(key, lambda _: part(), {}, is_due)):
            return part()
        recording.graph.replay({})
        result: T = recording.result
        return result

    def waves(self, slices: Slices) -> Iterator[list[int]]:
        """Groups the slices that run side by side. A small slice leaves most of a GPU idle, so in a graph some do."""
        indices = list(slices)
        width = self._wave if self._graph else 1
        for start in range(0, len(indices), width):
            yield indices[start : start + width]
            if self._graph:
                self._graph.join()

    def branch(self, index: int) -> contextlib.AbstractContextManager[None]:
        return self._graph.branch(index) if self._graph else contextlib.nullcontext()

    def kept(self, name: Hashable, tensors: dict[K, Tensor]) -> dict[K, Tensor]:
        """Moves values into the tensors that stay in place under this name, which all the graphs share."""
        if not self.is_active:
            return tensors
        kept = {}
        copies = defaultdict(list)
        for key, tensor in tensors.items():
            place = name, key, tensor.shape, tensor.dtype
            if tensor.layout is not torch.strided:
                self.give_up("a gradient is sparse")
                return tensors
            if place not in self._kept:
                if self._graph:  # It would lie in the working memory of the other graphs.
                    raise RuntimeError("the same shapes give other results from step to step")
                self._kept[place] = torch.empty_like(tensor)
            kept[key] = self._kept[place]
            if kept[key] is not tensor:
                copies[tensor.dtype].append((kept[key], tensor))
        for pairs in copies.values():
            targets, sources = zip(*pairs, strict=True)
            torch._foreach_copy_(targets, sources)
        return kept

    def give_up(self, reason: str) -> None:
        """Runs eagerly from now on, unless the settings demand graphs."""
        if self._is_required:
            raise refusal(self._config, reason)
        if self._is_wanted:
            self.reason = reason
        self._is_wanted = False
        self.is_active = False
        self._kept = {}
        self._recordings = {}

    def _activate(self) -> None:
        """Graphs work in memory of their own, beside that of eager steps. They take at most half of what is free."""
        self._forget()
        free, worked_in = self._graphs.spare_bytes()
        self._slice_bytes = max(1, worked_in + self._gradient_bytes)
        copies = free // (2 * self._slice_bytes)
        self._wave = min(max(1, copies), _MAX_WAVE)
        self.is_active = True
        if copies < 1 and not self._is_required:
            self.give_up(_NO_MEMORY)

    def _forget(self) -> None:
        self._graphs = CudaGraphs(self._group.device)
        self._seen.clear()
        self._recordings = {}
        self._is_full = False

    def _is_due(self, key: Hashable) -> bool:
        """Counts a run under this key, and returns whether its warm-up is over."""
        if len(self._seen) >= _MAX_KEYS:
            self._seen.clear()
        self._seen[key] += 1
        return self._seen[key] > WARM_UP

    def _recording(
        self, key: Hashable, part: Callable[[Slices], Any], slices: Slices, is_due: bool
    ) -> _Recording | None:
        if (recording := self._recordings.get(key)) or not is_due or self._is_full:
            return recording
        try:
            recording = self._capture(part, slices)
        except RuntimeError as error:
            self.give_up(_reason_for(error))
            return None
        self._recordings[key] = recording
        free, _ = self._graphs.spare_bytes()
        self._is_full = len(self._recordings) >= MAX_GRAPHS or free < self._slice_bytes
        return recording

    def _capture(self, part: Callable[[Slices], Any], slices: Slices) -> _Recording:
        if slices and (self._config.train.compile or not self._recordings):
            self._graphs.tidy_up()
        rows = on_device(slices, self._group.device)
        graph = self._graphs.new(slices)
        generators = self._graphs.host_generators()
        self._graph = graph
        try:
            with graph.capturing():
                result = part(rows)
        finally:
            self._graph = None
        if self._graphs.host_generators() != generators:
            raise RuntimeError("the loss draws random numbers on the host")
        return _Recording(graph, tree_leaves(rows), result)


def _is_numeric(column: object) -> bool:
    if isinstance(column, np.ndarray):
        return column.dtype.kind in "biuf"
    return type(column) is Tensor and column.layout is torch.strided and not column.is_nested


def _reason_for(error: RuntimeError) -> str:
    while isinstance(error.__context__, RuntimeError):  # Once CUDA has ended a capture, tidying up fails too.
        error = error.__context__
    if is_out_of_memory(error):
        return _NO_MEMORY
    if "synchroniz" in str(error):
        return "the step waits for the GPU, as .item(), an `if` on a tensor and a copy from the host do"
    first_line = str(error).strip().partition("\n")[0]
    return f"the capture failed ({first_line.rstrip('.')})"
