"""One phase's update: the same bits however its slices are spread over the workers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.config.importing import construct
from raytrain.config.settings import Config
from raytrain.engine.building import build_optimizer
from raytrain.engine.carry import Carry
from raytrain.engine.exchange import LocalSum, gradient_sum
from raytrain.engine.feed import Batch, on_device
from raytrain.engine.group import Group
from raytrain.engine.runtime import Runtime
from raytrain.engine.sums import COUNT, Sums, terms_of
from raytrain.optim.averaging import Average
from raytrain.optim.freezing import Freezer
from raytrain.optim.schedules import Span
from raytrain.samples.seeds import reseed
from raytrain.tasks.task import Loss, Phase, Slice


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
        settings = config.optimizer.for_phase(phase.name)
        self._freezer = Freezer(settings.freezes(), model, phase.module)
        self.optimizer = build_optimizer(config, phase.name, model, self._freezer.parameters, span)
        self.average: Average[Any] | None = (
            construct(settings.average, offered={"model": model, "part": phase.module}) if settings.average else None
        )
        self._slices = -(-config.train.batch_size // slice_size)
        self._sum = LocalSum([])
        self._full_size_loss = _compiled(phase.loss, runtime.exact) if config.train.compile else phase.loss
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

    def run(self, batch: Batch, step: int, repeat: int, factor: float) -> bool:
        """`factor` is the schedule's. Returns False if the gradient was not finite, and the update was skipped."""
        if batch.position.batch == 0:
            self.carry.clear()
        before = after = self._copy_buffers()
        terms: dict[int, dict[str, Tensor]] = {}
        self._sum.clear()
        for first in range(0, batch.slices, self._group.size):
            index = first + self._group.rank
            if first:
                self._set_buffers(before)
            reseed(self._runtime.device, self._seed, step, self.phase.name, repeat, index)
            compute = partial(self._slice_loss, batch, step, index, terms) if index in batch.own else None
            self._sum.add(compute, last=first + self._group.size >= batch.slices)
            if index == 0:
                after = self._copy_buffers()

        norm = self._set_gradients(terms, batch.slices)
        if not norm.isfinite():
            self._set_buffers(before)
            self.carry.clear()
            return False
        self._set_buffers(after)
        self._group.copy_from_first(self._model.buffers())
        self.optimizer.step(factor * batch.rate_factor, norm)
        if self.average:
            self.average.update(step)
        for index, values in terms.items():
            self.window.add(index, values)
        if self._group.rank == 0:
            self.window.add(0, {"grad_norm": norm, "updates": torch.tensor(1)})
        return True

    def _slice_loss(self, batch: Batch, step: int, index: int, terms: dict[int, dict[str, Tensor]]) -> Tensor:
        count = min(self.slice_size, batch.rows - index * self.slice_size)
        rows = Slice(on_device(batch.own[index], self._runtime.device), self.carry.get(index, count), batch.epoch, step)
        # A compiled kernel depends on the shapes seen before it, so short slices stay eager.
        full_size = count == self.slice_size
        with self._group.pulse.computing(timed=full_size), self._runtime.autocast():
            loss = (self._full_size_loss if full_size else self.phase.loss)(rows)
        terms[index] = terms_of(loss)
        if loss.carry is not None:
            self.carry.put(index, count, loss.carry)
        return loss.total

    def _set_gradients(self, terms: dict[int, dict[str, Tensor]], slices: int) -> Tensor:
        """Divides the summed gradients by the batch's count, and returns their norm."""
        # A place for each slice, so that counts with fractions also add up the same on any number of workers.
        counts = self.counted.new_zeros(slices)
        for index, values in terms.items():
            counts[index] = values[COUNT]
        count = self._group.add_up(counts).sum()
        self.counted += count
        divisor = count.where(count != 0, 1).float()
        for parameter, gradient in zip(self._sum.parameters, self._sum.total(), strict=True):
            # A GPU reduces an unaligned view of a bucket in another order than a tensor of its own.
            own_copy = self._runtime.exact and gradient.is_cuda
            parameter.grad = gradient / divisor if own_copy else gradient.div_(divisor)
        return self.optimizer.gradient_norm()

    def _copy_buffers(self) -> list[Tensor]:
        return [buffer.clone() for buffer in self._model.buffers()]

    def _set_buffers(self, saved: list[Tensor]) -> None:
        for buffer, value in zip(self._model.buffers(), saved, strict=True):
            buffer.copy_(value)


def _compiled(loss: Callable[[Slice], Loss], exact: bool) -> Callable[[Slice], Loss]:
    if not exact:
        return torch.compile(loss)
    # Splitting the graph at DDP's buckets would give one worker other kernels than two.
    whole: Callable[[Slice], Loss] = torch._dynamo.config.patch(optimize_ddp=False)(torch.compile(loss, dynamic=False))
    return whole
