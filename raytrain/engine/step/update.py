"""One phase's update: the same bits however its slices are spread over the workers, and no wait for the device."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.config.importing import construct
from raytrain.config.settings import Config
from raytrain.engine.building import build_optimizer
from raytrain.engine.distributed.gradient_sync import LocalSum, gradient_sum
from raytrain.engine.distributed.group import Flat, Group, flattened, overwrite
from raytrain.engine.distributed.optimizer_sharding import Shards
from raytrain.engine.runtime import Runtime
from raytrain.engine.step.carry import Carry
from raytrain.engine.step.compiling import compiled
from raytrain.engine.step.feed import Batch, on_device
from raytrain.engine.step.nonfinite import LossScale
from raytrain.engine.step.sums import COUNT, Sums, terms_of
from raytrain.optim.averaging import Average
from raytrain.optim.freezing import Freezer
from raytrain.optim.schedules import Span
from raytrain.rng import reseed
from raytrain.tasks.task import Phase, Slice

Terms = dict[int, dict[str, Tensor]]
"""Of the loss, for each of this worker's slices."""


class Updater:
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
        self.phase, self.slice_size = phase, slice_size
        self._model, self._runtime, self._group, self._seed = model, runtime, group, config.run.seed
        settings, mode = config.optimizer.for_phase(phase.name), config.train.compile
        self._freezer = Freezer(settings.freezes(), model, phase.module)
        self.optimizer = build_optimizer(config, phase.name, model, self._freezer.parameters, span)
        self.shards = Shards(self._freezer.parameters, group) if config.train.shard_optimizer else None
        if self.shards:
            self.optimizer.own = self.shards.own
        self.average: Average[Any] | None = (
            construct(settings.average, offered={"model": model, "part": phase.module}) if settings.average else None
        )
        self.scale = LossScale(runtime.device) if runtime.precision == "fp16" else None
        self._slices = -(-config.train.batch_size // slice_size)
        self._sum = LocalSum([])
        self._full_size_loss = compiled(phase.loss, mode, runtime.exact, phase.module) if mode else phase.loss
        self.carry = Carry(group, slice_size)
        self.window = Sums(group)
        """The terms of the loss since the last record."""
        self.counted = torch.zeros((), dtype=torch.float64, device=runtime.device)
        """Tokens or examples that all workers have seen in this attempt."""

    def freeze_for(self, step: int, epoch: float) -> None:
        """DDP is built over the parameters that train, so it is built again when they change."""
        if (trained := self._freezer.trained_from(step, epoch)) is not None:
            LocalSum(list(self._freezer.parameters.values())).clear()
            self._sum.close()
            self._sum = gradient_sum(trained, self._group, self._slices, self._runtime.exact)

    def run(self, batch: Batch, step: int, repeat: int, factor: float) -> Tensor:
        """`factor` is the schedule's. Returns whether the gradient was finite; if not, the update was skipped."""
        if batch.position.batch == 0:
            self.carry.clear()
        before = flattened(self._model.buffers())
        terms, after = self._add_up_slices(batch, step, repeat, before)
        divisor = self._count(terms, batch.slices)
        self._group.tracker.begin("update")
        norm = self.optimizer.step(factor * batch.rate_factor, divisor * self.scale.value if self.scale else divisor)
        finite = norm.isfinite()
        if before:
            overwrite(self._model.buffers(), {dtype: after[dtype].where(finite, before[dtype]) for dtype in before})
        self.carry.zero_unless(finite)
        if self.shards:
            self.shards.broadcast_parameters()
        if self.scale:
            self.scale.update(finite)
        if self.average:
            self.average.update(step)
        for index, values in terms.items():
            values |= {} if index else {"grad_norm": norm, "updates": finite}
            self.window.add(index, {name: value.where(finite, 0) for name, value in values.items()})
        return finite

    def _add_up_slices(self, batch: Batch, step: int, repeat: int, buffers: Flat) -> tuple[Terms, Flat]:
        """Leaves the sum in each parameter's `grad`. Every slice starts from `buffers`, and slice 0's are returned."""
        terms: Terms = {}
        after = buffers
        self._sum.clear()
        for first in range(0, batch.slices, self._group.world_size):
            index = first + self._group.rank
            if first and buffers:
                overwrite(self._model.buffers(), buffers)
            reseed(self._runtime.device, self._seed, step, self.phase.name, repeat, index)
            compute = partial(self._slice_loss, batch, step, index, terms) if index in batch.own else None
            self._sum.add(compute, last=first + self._group.world_size >= batch.slices)
            if not first and buffers:
                after = flattened(self._model.buffers())
        self._group.tracker.begin("exchange")
        for parameter, gradient in zip(self._sum.parameters, self._sum.total(), strict=True):
            # A GPU reduces an unaligned view of a bucket in another order than a tensor of its own.
            parameter.grad = gradient.clone() if self._runtime.exact and gradient.is_cuda else gradient
        return terms, self._group.broadcast_flat(0, after)

    def _slice_loss(self, batch: Batch, step: int, index: int, terms: Terms) -> Tensor:
        tracker, device = self._group.tracker, self._runtime.device
        tracker.begin("data")
        count = min(self.slice_size, batch.rows - index * self.slice_size)
        rows = Slice(on_device(batch.own[index], device), self.carry.get(index, count), batch.epoch, step)
        # A compiled kernel depends on the shapes seen before it, so short slices stay eager.
        full_size = count == self.slice_size
        tracker.begin("forward")
        with tracker.computing(timed=full_size), self._runtime.autocast():
            loss = (self._full_size_loss if full_size else self.phase.loss)(rows)
        terms[index] = terms_of(loss, device)
        if loss.carry is not None:
            self.carry.put(index, count, loss.carry)
        tracker.begin("backward")
        return loss.total * self.scale.value if self.scale else loss.total

    def _count(self, terms: Terms, slices: int) -> Tensor:
        """Of the whole batch, and never 0."""
        # A place for each slice, so that counts with fractions also add up the same on any number of workers.
        counts = self.counted.new_zeros(slices)
        for index, values in terms.items():
            counts[index] = values[COUNT]
        count = self._group.all_reduce(counts).sum()
        self.counted += count
        return count.where(count != 0, 1).float()
