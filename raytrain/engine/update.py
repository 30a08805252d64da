"""One phase's update: the same bits however its slices are spread over the workers."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from raytrain.config.settings import Config
from raytrain.engine.exchange import gradient_sum
from raytrain.engine.feed import Batch, on_device
from raytrain.engine.group import Group
from raytrain.engine.runtime import Runtime
from raytrain.engine.seeds import reseed
from raytrain.engine.sums import COUNT, Sums, terms_of
from raytrain.optim.optimizer import Optimizer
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
        steps: int,
    ) -> None:
        self.phase, self.slice_size = phase, slice_size
        self._model, self._runtime, self._group, self._seed = model, runtime, group, config.run.seed
        own = {id(parameter) for parameter in phase.module.parameters() if parameter.requires_grad}
        named = {name: parameter for name, parameter in model.named_parameters() if id(parameter) in own}
        self.optimizer = Optimizer(config.optimizer.for_phase(phase.name), named, steps)
        slices = -(-config.train.batch_size // slice_size)
        self._sum = gradient_sum(list(named.values()), group, slices, runtime.exact)
        self._full_size_loss = _compiled(phase.loss, runtime.exact) if config.train.compile else phase.loss
        self.carry: dict[int, dict[str, Tensor]] = {}
        """Recurrent state, by the index of this worker's slices."""
        self.window = Sums(group)
        """The terms of the loss since the last record."""
        self.counted = torch.zeros((), dtype=torch.float64, device=runtime.device)
        """Tokens or examples that all workers have seen in this attempt."""

    def run(self, batch: Batch, step: int, repeat: int, rate: float) -> bool:
        """Returns False if the gradient was not finite, and the update was skipped."""
        if batch.position.batch == 0:
            self.carry = {}
        before = after = self._copy_buffers()
        terms: dict[int, dict[str, Tensor]] = {}
        self._sum.clear()
        for first in range(0, batch.slices, self._group.size):
            index = first + self._group.rank
            if first:
                self._set_buffers(before)
            reseed(self._runtime.device, self._seed, step, self.phase.name, repeat, index)
            compute = partial(self._slice_loss, batch, index, terms) if index in batch.own else None
            self._sum.add(compute, last=first + self._group.size >= batch.slices)
            if index == 0:
                after = self._copy_buffers()

        norm = self._set_gradients(terms, batch.slices)
        if not norm.isfinite():
            self._set_buffers(before)
            self.carry = {}
            return False
        self._set_buffers(after)
        self._group.copy_from_first(self._model.buffers())
        self.optimizer.step(rate, norm)
        for index, values in terms.items():
            self.window.add(index, values)
        if self._group.rank == 0:
            self.window.add(0, {"grad_norm": norm, "updates": torch.tensor(1)})
        return True

    def _slice_loss(self, batch: Batch, index: int, terms: dict[int, dict[str, Tensor]]) -> Tensor:
        rows = Slice(on_device(batch.own[index], self._runtime.device), self.carry.get(index), batch.epoch)
        # A compiled kernel depends on the shapes seen before it, so short slices stay eager.
        full_size = (index + 1) * self.slice_size <= batch.rows
        with self._group.pulse.computing(timed=full_size), self._runtime.autocast():
            loss = (self._full_size_loss if full_size else self.phase.loss)(rows)
        terms[index] = {name: value.detach() for name, value in terms_of(loss).items()}
        if loss.carry is not None:
            self.carry[index] = {name: state.detach().contiguous() for name, state in loss.carry.items()}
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
