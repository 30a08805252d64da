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
from raytrain.engine.step.spikes import NormHistory
from raytrain.engine.step.sums import COUNT, BySlice, MetricSums
from raytrain.optim.averaging import Average
from raytrain.optim.optimizer import Parameters, is_usable
from raytrain.optim.schedules import Span
from raytrain.tasks.task import Phase


class _Applied(NamedTuple):
    """Holds what an update has left, apart from what it has changed in place."""

    finite: Tensor
    used: Tensor
    carry: BySlice
    sums: BySlice
    window: BySlice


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
        self.window = MetricSums(group, slices, in_turn=passes is not None) if config.train.rollbacks else None
        """The loss since it was last judged."""
        self.norms = NormHistory(config.train.skip_spikes, runtime.device) if config.train.skip_spikes else None
        self.units_seen = torch.zeros((), dtype=torch.float64, device=runtime.device)
        """The tokens or examples that all ranks together have trained on in this attempt."""

    def update(self, batch: Batch, step: int, repeat: int, lr_factor: float, agree: Agree) -> Tensor:
        """Trains on one batch. Returns two flags: whether the gradient was finite, and whether it was used."""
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
        key: tuple[Any, ...] = (
            tuple(each.grad is None for each in self._own),
            tuple(map(tuple, self.metrics.sums.values())),
        )
        if self.window:
            self.window.sums = self._kept("window", self.window.sums)
            key += tuple(map(tuple, self.window.sums.values()))
        applied = replayer.run_after(key, partial(self._apply, work, changes, count))
        self.carry.replace(applied.carry, (result.carry for result in work.results.values()))
        self.metrics.sums = applied.sums
        if self.window:
            self.window.sums = applied.window
        if self.shards:
            self.shards.broadcast_parameters()
        if self.average:
            self.average.update(step)
        return torch.stack((applied.finite, applied.used))

    def _apply(self, work: Work, changes: Changes, count: Tensor) -> _Applied:
        work.snapshot.apply(changes)
        self.units_seen += count
        divisor = count.where(count != 0, 1)
        if self.loss_scale:
            divisor = divisor * self.loss_scale.value
        max_norm = self.norms.limit() if self.norms else None
        norm = self.optimizer.step(self._lr_factor, divisor, max_norm)
        finite = norm.isfinite()
        used = is_usable(norm, max_norm) if self.norms else finite
        work.snapshot.restore_unless(used, changes)
        if self.norms:
            self.norms.add(norm)
        if self.loss_scale:
            self.loss_scale.update(finite)
        carry = self.carry.slices | {index: each.carry.tensors for index, each in work.results.items() if each.carry}
        terms = {index: each.terms for index, each in work.results.items()}
        if 0 in terms:  # Once for each update.
            terms[0] = terms[0] | {"grad_norm": norm, "updates": used}
        terms = _zeroed_unless(used, terms)
        sums = self._kept("sums", self.metrics.plus(terms))
        losses = {index: {name: named[name] for name in ("loss", COUNT)} for index, named in terms.items()}
        window = self._kept("window", self.window.plus(losses)) if self.window else {}
        return _Applied(finite, used, self._kept("carry", _zeroed_unless(used, carry)), sums, window)

    def _kept(self, name: str, by_slice: BySlice) -> BySlice:
        return {index: self.replayer.kept((name, index), tensors) for index, tensors in by_slice.items()}


def _zeroed_unless(keep: Tensor, by_slice: BySlice) -> BySlice:
    drop = ~keep
    return {
        index: {name: tensor.masked_fill(drop, 0) for name, tensor in tensors.items()}
        for index, tensors in by_slice.items()
    }
