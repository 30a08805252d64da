"""The first half of an update: the forward and backward pass of each of this rank's slices."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from raytrain.config.settings import Config
from raytrain.data.batches.shuffle import derive_seed
from raytrain.engine.distributed.gradient_sum import GradientSum
from raytrain.engine.distributed.group import Group
from raytrain.engine.runtime import Runtime
from raytrain.engine.sharding.casts import casts_repeated
from raytrain.engine.sharding.passes import Passes
from raytrain.engine.sharding.shard_sum import ShardSum
from raytrain.engine.step.backward import backward
from raytrain.engine.step.carry import Carry, Packed, pack_carry
from raytrain.engine.step.clock import Clock
from raytrain.engine.step.compiling import compile_loss, uses_cuda_graphs
from raytrain.engine.step.feed import Batch
from raytrain.engine.step.nonfinite import LossScale
from raytrain.engine.step.replay import Replayer, Slices
from raytrain.engine.step.single_row import single_row_batch_norm
from raytrain.engine.step.snapshot import Changes, MutableState, Snapshot
from raytrain.engine.step.sums import COUNT, terms_of
from raytrain.engine.step.transfer import on_device
from raytrain.optim.optimizer import Parameters
from raytrain.rng import seed_generators
from raytrain.tasks.task import Loss, Phase, Slice


class Result(NamedTuple):
    """Holds what one slice has given, apart from its gradients."""

    terms: dict[str, Tensor]
    carry: Packed | None


class Work(NamedTuple):
    """Holds what this rank's slices have given."""

    results: dict[int, Result]
    snapshot: Snapshot
    changes: Changes
    """What the first slice has changed."""
    finish_sum: Callable[..., tuple[Tensor, list[bool]]]
    """Takes the arguments of `GradientSum.finish` that follow the first."""


@dataclass(frozen=True)
class _Request:
    """Describes the slices of one update, apart from their rows."""

    batch: Batch
    clock: tuple[Any, Any]
    seeds: dict[int, int]


@dataclass
class SliceRunner:
    """Runs a phase's loss and its backward pass on slices, and has their gradients added up."""

    phase: Phase
    parameters: Parameters
    state: MutableState
    config: Config
    runtime: Runtime
    group: Group
    slice_size: int
    carry: Carry
    loss_scale: LossScale | None
    replayer: Replayer
    passes: Passes | None

    def __post_init__(self) -> None:
        self.warnings: list[str] = []
        """They wait here until the loop reports them."""
        self._own: list[Tensor] = list(self.parameters.values())
        self._others: list[Tensor] = []  # FSDP2 needs the whole backward pass, and its sum drops what is not trained.
        self._clock = Clock(self.state.root.task, self.group.device)
        compiles = self.config.train.compile
        exact = self.runtime.exact
        self._sum: GradientSum | ShardSum
        if self.passes:
            self._sum = ShardSum(self._own, self.passes)
        else:
            self._others = [tensor for name, tensor in self.state.parameters.items() if name not in self.parameters]
            slices = math.ceil(self.config.train.batch_size / self.slice_size)
            self._sum = GradientSum(
                self._own, self.group, slices, exact, uses_cuda_graphs(compiles), self.replayer.kept
            )
        self._compiled_loss = None
        if compiles:
            blocks = [block.module for block in self.passes.shards.blocks] if self.passes else None
            warn = self.warnings.append
            self._compiled_loss = compile_loss(self.phase.loss, compiles, exact, self.phase.module, warn, blocks)

    def run(self, batch: Batch, step: int, repeat: int) -> Work:
        seed = self.config.run.seed
        seeds = {index: derive_seed(seed, step, self.phase.name, repeat, index) for index in batch.slices}
        request = _Request(batch, self._clock.at(batch.epoch, step), seeds)
        if self.passes:
            return self._run_rounds(request)
        key = batch.rows, self.carry.shapes()
        return self.replayer.run_slices(key, partial(self._run_slices, request), batch.slices, seeds)

    def run_pass(self, run_slice: Callable[[], Result]) -> Result:
        """Runs one slice of a sharded model."""
        assert self.passes
        with self.runtime.kernels_required(), self.passes.training(), casts_repeated(self.runtime.precision):
            return run_slice()

    def _run_slices(self, request: _Request, slices: Slices) -> Work:
        assert isinstance(self._sum, GradientSum)
        replayer = self.replayer
        snapshot = Snapshot(self.state)
        results: dict[int, Result] = {}
        changes = None
        self._sum.begin(request.batch.slice_count, overlaps=not replayer.is_active)
        for wave in replayer.waves(slices):
            self._sum.add_up()
            for index in wave:
                with replayer.branch(index), snapshot.revisited(replayer.is_capturing, is_first=not results):
                    results[index] = self._run_relaxing(
                        partial(self._run_slice, request, index, slices[index]), snapshot
                    )
                    changes = changes or snapshot.changes()
        return Work(results, snapshot, changes or snapshot.changes(), partial(self._sum.finish, self._sum.own()))

    def _run_relaxing(self, run_slice: Callable[[], Result], snapshot: Snapshot) -> Result:
        """Begins the slice again if it has met an operation without a deterministic kernel, and that is allowed."""
        assert isinstance(self._sum, GradientSum)
        try:
            return run_slice()
        except RuntimeError as error:
            if not self.runtime.relaxes_for(error):
                raise
        self._sum.discard()
        snapshot.restore()
        return run_slice()

    def _run_rounds(self, request: _Request) -> Work:
        """A sharded model needs all ranks in every round. One without a slice repeats one."""
        batch = request.batch
        snapshot = Snapshot(self.state)
        results: dict[int, Result] = {}
        changes = None
        self._sum.begin(batch.slice_count)
        for first in range(0, batch.slice_count, self.group.world_size):
            if first:
                snapshot.restore()
            index = first + self.group.rank
            taken = index if index < batch.slice_count else min(batch.slices)
            result = self.run_pass(partial(self._run_slice, request, taken, batch.slices[taken]))
            if taken == index:
                results[index] = result
            changes = changes or snapshot.changes()
        return Work(results, snapshot, changes or snapshot.changes(), self._sum.finish)

    def _run_slice(self, request: _Request, index: int, columns: Any) -> Result:
        group = self.group
        group.tracker.begin("data")
        if not self.replayer.is_capturing:  # A graph is given its seeds at each replay.
            seed_generators(group.device, request.seeds[index])
        size = min(self.slice_size, request.batch.rows - index * self.slice_size)
        rows = Slice(on_device(columns, group.device), self.carry.get(index, size), *request.clock)
        with single_row_batch_norm() if size == 1 < self.slice_size else contextlib.nullcontext():
            group.tracker.begin("forward")
            forward = partial(self._forward, rows, size)
            loss = self.passes.forward(forward) if self.passes else forward()
            terms = terms_of(loss, group.device)
            group.tracker.begin("backward")
            total = loss.total * self.loss_scale.value if self.loss_scale else loss.total
            run_backward = partial(backward, total, self._own, self._others)
            self._sum.add(index, run_backward, terms[COUNT], _is_void(loss, terms[COUNT]))
        return Result(terms, None if loss.carry is None else pack_carry(loss.carry, size))

    def _forward(self, rows: Slice, size: int) -> Loss:
        tracker = self.group.tracker
        is_whole = size == self.slice_size
        is_timed = is_whole and not self.replayer.is_capturing
        # A compiled kernel depends on the shapes seen before it, so a short slice stays eager.
        loss = self._compiled_loss if is_whole and self._compiled_loss else self.phase.loss
        with tracker.timed_forward() if is_timed else tracker.doing("working"), self.runtime.autocast():
            return loss(rows)


def _is_void(loss: Loss, count: Tensor) -> Tensor | None:
    """Returns whether the loss is a mean over nothing, whose gradient is NaN. None if the host knows that it is not."""
    is_on_host = not isinstance(loss.count, Tensor) or loss.count.is_cpu
    if not loss.is_mean or (is_on_host and loss.count != 0):
        return None
    return count == 0
