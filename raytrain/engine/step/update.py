"""One phase's update: the forward and backward pass of each slice, the gradient sync and the optimizer's step."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.config.importing import instantiate
from raytrain.config.settings import Config
from raytrain.engine.building import build_optimizer
from raytrain.engine.distributed.gradient_sync import LocalSum, gradient_sum
from raytrain.engine.distributed.group import Group
from raytrain.engine.distributed.optimizer_sharding import OptimizerShards
from raytrain.engine.runtime import Runtime
from raytrain.engine.step.buffers import Buffers
from raytrain.engine.step.carry import Carry
from raytrain.engine.step.compiling import compile_loss
from raytrain.engine.step.feed import Batch
from raytrain.engine.step.nonfinite import LossScale
from raytrain.engine.step.sums import COUNT, MetricSums, terms_of
from raytrain.engine.step.transfer import on_device
from raytrain.optim.averaging import Average
from raytrain.optim.freezing import Freezer
from raytrain.optim.schedules import Span
from raytrain.rng import reseed
from raytrain.tasks.task import Phase, Slice

SliceTerms = dict[int, dict[str, Tensor]]
"""The terms of the loss for each of this rank's slices, by the slice's index."""


class Updater:
    """Runs the updates of one phase, and holds its optimizer and all else that those updates change.

    An update gives the same bits however its slices are spread over the ranks. With a fused optimizer it never waits
    for the device: even the decision to skip stays there, as a tensor.
    """

    def __init__(
        self,
        phase: Phase,
        model: nn.Module,
        config: Config,
        runtime: Runtime,
        group: Group,
        slice_size: int,
        span: Span,
    ) -> None:
        self.phase = phase
        self._model = model
        self._runtime = runtime
        self._group = group
        self._seed = config.run.seed
        self._slice_size = slice_size
        self._slice_count = math.ceil(config.train.batch_size / slice_size)
        self._gradient_sum = LocalSum([])
        self._compiled_loss = compile_loss(phase.loss, config.train.compile, runtime.exact, phase.module)
        settings = config.optimizer.for_phase(phase.name)
        self._freezer = Freezer(settings.freezes(), model, phase.module)
        self.optimizer = build_optimizer(config, phase.name, model, self._freezer.parameters, span)
        self.shards = OptimizerShards(self.optimizer, group) if config.train.shard_optimizer else None
        self.average: Average[Any] | None = None
        if settings.average:
            self.average = instantiate(settings.average, optional={"model": model, "module": phase.module})
        self.loss_scale = LossScale(runtime.device) if runtime.precision == "fp16" else None
        self.carry = Carry(group, slice_size)
        self.metrics = MetricSums(group)
        """The terms of the loss since they were last logged."""
        self.units_seen = torch.zeros((), dtype=torch.float64, device=runtime.device)
        """The tokens or examples that all ranks together have trained on in this attempt."""

    def freeze(self, step: int, epoch: float) -> None:
        """Applies `optimizer.freeze`. DDP covers only the parameters that train, so it is rebuilt when they change."""
        trainable = self._freezer.apply(step, epoch)
        if trainable is not None:
            for parameter in self._freezer.parameters.values():
                parameter.grad = None
            self._gradient_sum.close()
            self._gradient_sum = gradient_sum(trainable, self._group, self._slice_count, self._runtime.exact)

    def update(self, batch: Batch, step: int, repeat: int, lr_factor: float) -> Tensor:
        """Trains on one batch. Returns whether the gradient was finite; if it was not, the update was skipped."""
        if batch.position.batch == 0:
            self.carry.clear()
        buffers = Buffers(self._model)
        terms = self._accumulate_gradients(batch, step, repeat, buffers)
        divisor = self._global_count(terms, batch.slice_count)

        self._group.tracker.begin("update")
        norm = self.optimizer.step(lr_factor * batch.lr_factor, self._scaled(divisor))
        finite = norm.isfinite()

        buffers.commit(finite)
        self.carry.zero_unless(finite)
        if self.shards:
            self.shards.broadcast_parameters()
        if self.loss_scale:
            self.loss_scale.update(finite)
        if self.average:
            self.average.update(step)
        for index, values in terms.items():
            if index == 0:  # Once for each update.
                values |= {"grad_norm": norm, "updates": finite}
            self.metrics.add(index, {name: value.where(finite, 0) for name, value in values.items()})
        return finite

    def _accumulate_gradients(self, batch: Batch, step: int, repeat: int, buffers: Buffers) -> SliceTerms:
        """Leaves the gradient of the whole batch's summed loss in each parameter's `grad`."""
        group = self._group
        terms: SliceTerms = {}
        self._gradient_sum.zero_grad()
        for first in range(0, batch.slice_count, group.world_size):  # In each round, a rank takes one slice.
            index = first + group.rank
            if first > 0:
                buffers.reset()
            reseed(group.device, self._seed, step, self.phase.name, repeat, index)
            forward = partial(self._forward, batch, step, index, terms) if index in batch.slices else None
            self._gradient_sum.add(forward, last=first + group.world_size >= batch.slice_count)
            if first == 0:
                buffers.capture()
        group.tracker.begin("exchange")
        for parameter, gradient in zip(self._gradient_sum.parameters, self._gradient_sum.total(), strict=True):
            # A GPU reduces an unaligned view of a bucket in another order than a tensor of its own.
            parameter.grad = gradient.clone() if self._runtime.exact and gradient.is_cuda else gradient
        buffers.broadcast(group)
        return terms

    def _forward(self, batch: Batch, step: int, index: int, terms: SliceTerms) -> Tensor:
        """Returns the summed loss of one slice, and adds the slice to `terms`."""
        tracker = self._group.tracker
        device = self._group.device
        tracker.begin("data")
        size = min(self._slice_size, batch.rows - index * self._slice_size)
        rows = Slice(on_device(batch.slices[index], device), self.carry.get(index, size), batch.epoch, step)
        tracker.begin("forward")
        if size == self._slice_size:
            with tracker.timed_forward(), self._runtime.autocast():
                loss = self._compiled_loss(rows)
        else:  # A compiled kernel depends on the shapes seen before it, so a short slice stays eager.
            with tracker.doing("working"), self._runtime.autocast():
                loss = self.phase.loss(rows)
        terms[index] = terms_of(loss, device)
        if loss.carry is not None:
            self.carry.put(index, size, loss.carry)
        tracker.begin("backward")
        return self._scaled(loss.total)

    def _global_count(self, terms: SliceTerms, slice_count: int) -> Tensor:
        """Returns the number of tokens or examples in the whole batch, or 1 if it has none."""
        # Each slice has its own element, so that counts with fractions also add up the same on any number of ranks.
        counts = self.units_seen.new_zeros(slice_count)
        for index, values in terms.items():
            counts[index] = values[COUNT]
        count = self._group.all_reduce(counts).sum()
        self.units_seen += count
        return count.where(count != 0, 1).float()

    def _scaled(self, tensor: Tensor) -> Tensor:
        return tensor * self.loss_scale.value if self.loss_scale else tensor
