"""One phase's update: its slices, the sum of their gradients across the ranks, and the optimizer's step."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raytrain.config.importing import instantiate
from raytrain.config.settings import Config
from raytrain.engine.building import build_optimizer
from raytrain.engine.distributed.gradient_sum import Agree
from raytrain.engine.distributed.group import Group
from raytrain.engine.distributed.optimizer_sharding import OptimizerShards
from raytrain.engine.runtime import Runtime
from raytrain.engine.sharding.norms import gradient_norms
from raytrain.engine.sharding.passes import Passes
from raytrain.engine.step.carry import Carry
from raytrain.engine.step.feed import Batch
from raytrain.engine.step.nonfinite import LossScale
from raytrain.engine.step.replay import Replayer
from raytrain.engine.step.slices import SliceRunner, Work
from raytrain.engine.step.snapshot import Changes, MutableState
from raytrain.engine.step.sums import BySlice, MetricSums
from raytrain.optim.averaging import Average
from raytrain.optim.optimizer import Parameters
from raytrain.optim.schedules import Span
from raytrain.tasks.task import Phase


class _Applied(NamedTuple):
    """Holds what an update has left, apart from what it has changed in place."""

    finite: Tensor
    carry: BySlice
    sums: BySlice


class Updater:
    """Runs the updates of one phase, and holds its optimizer and all else that those updates change.

    An update gives the same bits however its slices are spread over the ranks, and whether or not it is replayed. With
    a built-in optimizer it never waits for the device: even the decision to skip stays there, as a tensor.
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
        self._group = group
        self._own: list[Tensor] = list(parameters.values())
        slices = math.ceil(config.train.batch_size / slice_size)
        self.replayer = Replayer(config, state, group, self._own)
        self.loss_scale = LossScale(runtime.device) if runtime.precision == "fp16" else None
        self.carry = Carry(group, slice_size, group.share(slices, in_turn=passes is not None))
        self.runner = SliceRunner(
            phase,
            parameters,
            state,
            config,
            runtime,
            group,
            slice_size,
            self.carry,
            self.loss_scale,
            self.replayer,
            passes,
        )
        self.optimizer = build_optimizer(config, phase.name, state.root, parameters, span)
        self._lr_factor = torch.zeros((), dtype=torch.float64, device=runtime.device)
        self.shards = OptimizerShards(self.optimizer, group) if config.train.shard_optimizer and not passes else None
        if passes:
            self.optimizer.update_rows(partial(gradient_norms, passes.shards))
        self.average: Average[Any] | None = None
        if average := config.optimizer.for_phase(phase.name).average:
            averaged = {"model": state.root.model, "module": phase.module, "left_out": state.base}
            self.average = instantiate(average, optional=averaged)
        self.metrics = MetricSums(group, slices, in_turn=passes is not None)
        """The terms of the loss since they were last logged."""
        self.units_seen = torch.zeros((), dtype=torch.float64, device=runtime.device)
        """The tokens or examples that all ranks together have trained on in this attempt."""

    def update(self, batch: Batch, step: int, repeat: int, lr_factor: float, agree: Agree) -> Tensor:
        """Trains on one batch. Returns whether the gradient was finite; if it was not, the update was skipped."""
        tracker = self._group.tracker
        replayer = self.replayer
        replayer.begin_update()
        if batch.position.batch == 0:
            self.carry.clear()
        self.carry.slices = self._kept("carry", self.carry.slices)
        work = self.runner.run(batch, step, repeat)

        tracker.begin("exchange")
        count, (has_other,) = work.finish_sum(agree, bool(work.changes.other))
        changes = work.changes.broadcast(self._group, has_other)
        if has_other:
            replayer.give_up("the forward pass replaces a buffer, where it could change it in place")

        tracker.begin("update")
        self._lr_factor.fill_(lr_factor * batch.lr_factor)
        self.metrics.sums = self._kept("sums", self.metrics.sums)
        key = tuple(each.grad is None for each in self._own), tuple(map(tuple, self.metrics.sums.values()))
        applied = replayer.run_after(key, partial(self._apply, work, changes, count))
        self.carry.replace(applied.carry, (result.carry for result in work.results.values()))
        self.metrics.sums = applied.sums
        if self.shards:
            self.shards.broadcast_parameters()
        if self.average:
            self.average.update(step)
        return applied.finite.clone()

    def _apply(self, work: Work, changes: Changes, count: Tensor) -> _Applied:
        work.snapshot.apply(changes)
        self.units_seen += count
        divisor = count.where(count != 0, 1)
        norm = self.optimizer.step(self._lr_factor, divisor * self.loss_scale.value if self.loss_scale else divisor)
        finite = norm.isfinite()
        work.snapshot.restore_unless(finite, changes)
        if self.loss_scale:
            self.loss_scale.update(finite)
        carry = self.carry.slices | {index: each.carry.tensors for index, each in work.results.items() if each.carry}
        terms = {index: each.terms for index, each in work.results.items()}
        if 0 in terms:  # Once for each update.
            terms[0] = terms[0] | {"grad_norm": norm, "updates": finite}
        sums = self.metrics.plus(_zeroed_unless(finite, terms))
        return _Applied(finite, self._kept("carry", _zeroed_unless(finite, carry)), self._kept("sums", sums))

    def _kept(self, name: str, by_slice: BySlice) -> BySlice:
        return {index: self.replayer.kept((name, index), tensors) for index, tensors in by_slice.items()}


def _zeroed_unless(keep: Tensor, by_slice: BySlice) -> BySlice:
    drop = ~keep
    return {
        index: {name: tensor.masked_fill(drop, 0) for name, tensor in tensors.items()}
        for index, tensors in by_slice.items()
    }
