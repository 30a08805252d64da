"""One phase's update: the forward and backward pass of each slice, the gradients' sum and the optimizer's step."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from raytrain.config.importing import instantiate
from raytrain.config.settings import Config
from raytrain.engine.building import build_optimizer
from raytrain.engine.distributed.gradient_sum import Agree, GradientSum
from raytrain.engine.distributed.group import Group
from raytrain.engine.distributed.optimizer_sharding import OptimizerShards
from raytrain.engine.runtime import Runtime
from raytrain.engine.sharding.casts import casts_repeated
from raytrain.engine.sharding.norms import gradient_norms
from raytrain.engine.sharding.passes import Passes
from raytrain.engine.sharding.shard_sum import ShardSum
from raytrain.engine.step.backward import backward
from raytrain.engine.step.carry import Carry
from raytrain.engine.step.compiling import compile_loss, uses_cuda_graphs
from raytrain.engine.step.feed import Batch
from raytrain.engine.step.nonfinite import LossScale
from raytrain.engine.step.single_row import single_row_batch_norm
from raytrain.engine.step.snapshot import Changes, MutableState, Snapshot
from raytrain.engine.step.sums import COUNT, MetricSums, terms_of
from raytrain.engine.step.transfer import on_device
from raytrain.optim.averaging import Average
from raytrain.optim.optimizer import Parameters
from raytrain.optim.schedules import Span
from raytrain.rng import reseed
from raytrain.tasks.task import Loss, Phase, Slice

Terms = dict[str, Tensor]


class Updater:
    """Runs the updates of one phase, and holds its optimizer and all else that those updates change.

    An update gives the same bits however its slices are spread over the ranks. With a fused optimizer it never waits
    for the device: even the decision to skip stays there, as a tensor.
    """

    def __init__(
        self,
        phase: Phase,
        parameters: Parameters,
        state: MutableState,
        config: Config,
        runtime: Runtime,
        group: Group,
        slice_size: int,
        span: Span,
        passes: Passes | None = None,
    ) -> None:
        self.phase = phase
        self._state = state
        self._runtime = runtime
        self._group = group
        self._passes = passes
        self._seed = config.run.seed
        self._slice_size = slice_size
        self._own: list[Tensor] = list(parameters.values())
        self._others: list[Tensor] = [tensor for name, tensor in state.parameters.items() if name not in parameters]
        slices = math.ceil(config.train.batch_size / slice_size)
        compiles = config.train.compile
        own_slices = group.share(slices, in_turn=passes is not None)
        self._gradient_sum: GradientSum | ShardSum
        if passes:
            self._others = []  # FSDP2 needs the whole backward pass, and the sum drops what the phase does not train.
            self._gradient_sum = ShardSum(self._own, passes)
        else:
            self._gradient_sum = GradientSum(self._own, group, slices, runtime.exact, uses_cuda_graphs(compiles))
        self.warnings: list[str] = []
        """They wait here until the loop reports them."""
        self._compiled_loss = None
        if compiles:
            blocks = [block.module for block in passes.shards.blocks] if passes else None
            warn = self.warnings.append
            self._compiled_loss = compile_loss(phase.loss, compiles, runtime.exact, phase.module, warn, blocks)
        self.optimizer = build_optimizer(config, phase.name, state.root, parameters, span)
        self.shards = OptimizerShards(self.optimizer, group) if config.train.shard_optimizer and not passes else None
        if passes:
            self.optimizer.update_rows(partial(gradient_norms, passes.shards))
        self.average: Average[Any] | None = None
        if average := config.optimizer.for_phase(phase.name).average:
            averaged = {"model": state.root.model, "module": phase.module, "left_out": state.base}
            self.average = instantiate(average, optional=averaged)
        self.loss_scale = LossScale(runtime.device) if runtime.precision == "fp16" else None
        self.carry = Carry(group, slice_size, own_slices)
        self.metrics = MetricSums(group, slices, in_turn=passes is not None)
        """The terms of the loss since they were last logged."""
        self.units_seen = torch.zeros((), dtype=torch.float64, device=runtime.device)
        """The tokens or examples that all ranks together have trained on in this attempt."""

    def update(self, batch: Batch, step: int, repeat: int, lr_factor: float, agree: Agree) -> Tensor:
        """Trains on one batch. Returns whether the gradient was finite; if it was not, the update was skipped."""
        tracker = self._group.tracker
        if batch.position.batch == 0:
            self.carry.clear()
        snapshot = Snapshot(self._state)
        terms, changes = (self._run_rounds if self._passes else self._run_slices)(batch, step, repeat, snapshot)

        tracker.begin("exchange")
        count, (has_other,) = self._gradient_sum.finish(agree, bool(changes.other))
        changes = changes.broadcast(self._group, has_other)

        tracker.begin("update")
        snapshot.apply(changes)
        self.units_seen += count
        norm = self.optimizer.step(lr_factor * batch.lr_factor, self._scaled(count.where(count != 0, 1)))
        finite = norm.isfinite()
        if self.shards:
            self.shards.broadcast_parameters()
        snapshot.restore_unless(finite, changes)
        self.carry.zero_unless(finite)
        if self.loss_scale:
            self.loss_scale.update(finite)
        if self.average:
            self.average.update(step)
        for index, values in terms.items():
            if index == 0:  # Once for each update.
                values |= {"grad_norm": norm, "updates": finite}
            self.metrics.add(index, {name: value.where(finite, 0) for name, value in values.items()})
        return finite

    def run_pass(self, run_slice: Callable[[], Terms]) -> Terms:
        """Runs one slice of a sharded model."""
        assert self._passes
        with self._runtime.kernels_required(), self._passes.training(), casts_repeated(self._runtime.precision):
            return run_slice()

    def _run_slices(self, batch: Batch, step: int, repeat: int, snapshot: Snapshot) -> tuple[dict[int, Terms], Changes]:
        """Returns the terms of each of this rank's slices, and what the first of them has changed."""
        terms: dict[int, Terms] = {}
        changes = None
        assert isinstance(self._gradient_sum, GradientSum)
        self._gradient_sum.begin(batch.slice_count)
        for index in batch.slices:
            if terms:
                snapshot.restore()
            run = partial(self._run_slice, batch, step, repeat, index)
            try:
                terms[index] = run()
            except RuntimeError as error:
                if not self._runtime.relaxes_for(error):
                    raise
                self._gradient_sum.discard()
                snapshot.restore()
                terms[index] = run()
            changes = changes or snapshot.changes()
        return terms, changes or snapshot.changes()

    def _run_rounds(self, batch: Batch, step: int, repeat: int, snapshot: Snapshot) -> tuple[dict[int, Terms], Changes]:
        """Does the same for a sharded model, which needs all ranks in every round. One without a slice repeats one."""
        terms: dict[int, Terms] = {}
        changes = None
        self._gradient_sum.begin(batch.slice_count)
        for first in range(0, batch.slice_count, self._group.world_size):
            if first:
                snapshot.restore()
            index = first + self._group.rank
            if index < batch.slice_count:
                terms[index] = self.run_pass(partial(self._run_slice, batch, step, repeat, index))
            else:
                self.run_pass(partial(self._run_slice, batch, step, repeat, min(batch.slices), keeps_carry=False))
            changes = changes or snapshot.changes()
        return terms, changes or snapshot.changes()

    def _run_slice(self, batch: Batch, step: int, repeat: int, index: int, keeps_carry: bool = True) -> Terms:
        group = self._group
        group.tracker.begin("data")
        reseed(group.device, self._seed, step, self.phase.name, repeat, index)
        size = min(self._slice_size, batch.rows - index * self._slice_size)
        rows = Slice(on_device(batch.slices[index], group.device), self.carry.get(index, size), batch.epoch, step)
        with single_row_batch_norm() if size == 1 < self._slice_size else contextlib.nullcontext():
            group.tracker.begin("forward")
            forward = partial(self._forward, rows, size)
            loss = self._passes.forward(forward) if self._passes else forward()
            terms = terms_of(loss, group.device)
            group.tracker.begin("backward")
            run_backward = partial(backward, self._scaled(loss.total), self._own, self._others)
            self._gradient_sum.add(index, run_backward, terms[COUNT], _is_void(loss, terms[COUNT]))
        if loss.carry is not None and keeps_carry:
            self.carry.put(index, size, loss.carry)
        return terms

    def _forward(self, rows: Slice, size: int) -> Loss:
        tracker = self._group.tracker
        if size == self._slice_size:
            with tracker.timed_forward(), self._runtime.autocast():
                return (self._compiled_loss or self.phase.loss)(rows)
        # A compiled kernel depends on the shapes seen before it, so a short slice stays eager.
        with tracker.doing("working"), self._runtime.autocast():
            return self.phase.loss(rows)

    def _scaled(self, tensor: Tensor) -> Tensor:
        return tensor * self.loss_scale.value if self.loss_scale else tensor


def _is_void(loss: Loss, count: Tensor) -> Tensor | None:
    """Returns whether the loss is a mean over nothing, whose gradient is NaN. None if the host knows that it is not."""
    known = count if count.is_cpu else loss.count
    is_on_host = not isinstance(known, Tensor) or known.is_cpu
    if not loss.is_mean or (is_on_host and known != 0):
        return None
    return count == 0
