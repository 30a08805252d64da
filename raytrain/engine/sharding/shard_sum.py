"""Adds up the gradients of a sharded model in the tree, each rank those of its own rows.

The ranks take a batch's slices in turn, a round at a time. As a unit's backward pass ends, an all-to-all brings each
rank its rows of that round's gradients, which are the tree's next leaves.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from raytrain.engine.distributed.exchange import fill_with_nothing
from raytrain.engine.distributed.gradient_sum import Agree
from raytrain.engine.distributed.group import wait
from raytrain.engine.distributed.tree import Subtree, Tree
from raytrain.engine.sharding.passes import Passes
from raytrain.engine.sharding.shards import Slot, Unit
from raytrain.optim.gradients import whole_shape


@dataclass
class _Bucket:
    """Lays out the gradients of one type in one unit as a row for each rank, and holds their sum so far."""

    dtype: torch.dtype
    places: dict[Slot, slice] = field(default_factory=dict)
    size: int = 0
    tree: Tree[Tensor] = field(default_factory=lambda: Tree(Tensor.add_))


@dataclass
class _Transfer:
    """Holds a round's gradients on their way to a bucket's tree."""

    bucket: _Bucket
    work: Any
    received: Tensor
    """(ranks, size)"""
    slices: range


class ShardSum:
    """Does for a sharded model what GradientSum does for a whole one. `add` is called once in each round.

    Every rank gets all of the gradient of a parameter that stays whole, and of the count.
    """

    def __init__(self, parameters: Iterable[Tensor], passes: Passes) -> None:
        self._passes = passes
        self._shards = passes.shards
        self._group = passes.shards.group
        self._count = torch.zeros((), device=self._group.device)
        self._parameters = [*parameters, self._count]
        self._whole = [Slot(each, gathered=each) for each in (*self._shards.whole, self._count)]

    def begin(self, present: int) -> None:
        """Starts the sum of a batch that has this many slices."""
        for parameter in self._parameters:
            parameter.grad = None
        self._passes.begin_batch()
        self._slices = range(present)
        """Those of this round and the later ones."""
        self._used: set[Tensor] = set()
        self._transfer: _Transfer | None = None
        trained = {each for each in self._parameters if each.requires_grad or each is self._count}
        units = (*self._shards.blocks, self._shards.root)
        self._buckets = {unit: self._lay_out(self._slots_of(unit), trained) for unit in units}

    def add(self, _: int, backward: Callable[[], None], count: Tensor, is_void: Tensor | None = None) -> None:
        """Runs a round's backward pass. If the round has no slice for this rank, the others ignore what it sends."""
        self._is_void = is_void
        self._count.grad = count.to(self._count.dtype, copy=True)
        self._passes.backward(backward, self._send)
        self._slices = self._slices[self._group.world_size :]

    def finish(self, agree: Agree, *flags: bool) -> tuple[Tensor, list[bool]]:
        """Completes the sum. Returns the batch's count, and for each of the flags whether any rank has set it."""
        joined = agree(*flags, *(parameter in self._used for parameter in self._parameters))
        used = set(itertools.compress(self._parameters, joined[len(flags) :]))
        self._receive()
        for bucket in itertools.chain.from_iterable(self._buckets.values()):
            total = bucket.tree.total()
            for slot, place in bucket.places.items():
                if slot.own in used:
                    gradient = total[place][: slot.own.numel()].view_as(slot.own)
                    slot.own.grad = gradient if slot.own.grad is None else slot.own.grad.add_(gradient)
        self._buckets = {}
        assert self._count.grad is not None
        return self._count.grad.clone(), joined[: len(flags)]

    def _slots_of(self, unit: Unit) -> list[Slot]:
        return unit.slots + self._whole if unit is self._shards.root else unit.slots

    def _lay_out(self, slots: list[Slot], trained: set[Tensor]) -> list[_Bucket]:
        by_dtype = defaultdict(list)
        for slot in slots:
            if slot.own in trained:
                by_dtype[slot.own.dtype].append(slot)
        buckets = []
        for dtype, members in by_dtype.items():
            bucket = _Bucket(dtype)
            for slot in members:
                size = slot.own.numel()
                if slot.own in self._shards:
                    rows, *rest = whole_shape(slot.own)
                    size = math.ceil(rows / self._group.world_size) * math.prod(rest)
                bucket.places[slot] = slice(bucket.size, bucket.size + size)
                bucket.size += size
            buckets.append(bucket)
        return buckets

    @torch.no_grad()
    def _send(self, unit: Unit) -> None:
        ranks = self._group.world_size
        self._receive()
        for bucket in self._buckets[unit]:
            rows = torch.empty(ranks, bucket.size, dtype=bucket.dtype, device=self._group.device)
            for slot, place in bucket.places.items():
                self._take(slot, rows[:, place])
            if self._is_void is not None:
                rows.masked_fill_(self._is_void, 0)
            received = torch.empty_like(rows) if ranks > 1 else rows
            work = dist.all_to_all_single(received, rows, async_op=True) if ranks > 1 else None
            self._receive()
            self._transfer = _Transfer(bucket, work, received, self._slices[:ranks])
        for slot in self._slots_of(unit):
            if slot.gathered is not None:
                slot.gathered.grad = None  # The phase does not train it.

    def _take(self, slot: Slot, target: Tensor) -> None:
        """Moves a gradient into its place (ranks, size). The last ranks' rows may end early."""
        gradient = None if slot.gathered is None else slot.gathered.grad
        if slot.gathered is None or gradient is None:
            fill_with_nothing(target)
            return
        slot.gathered.grad = None
        if self._group.rank < len(self._slices):
            self._used.add(slot.own)
        values = gradient.to_dense().reshape(-1)
        if slot.own not in self._shards:
            target.copy_(values)
            return
        size = target.shape[1]
        full, rest = divmod(len(values), size)
        target[:full] = values[: full * size].view(full, size)
        if full < len(target):
            target[full:].zero_()
            target[full, :rest] = values[full * size :]

    def _receive(self) -> None:
        if (transfer := self._transfer) is None:
            return
        self._transfer = None
        if transfer.work:
            wait(transfer.work)
        tree = transfer.bucket.tree
        for index, leaf in zip(transfer.slices, transfer.received, strict=False):
            tree.push(index, 1, leaf)
        if transfer.work:  # A view would keep every rank's row alive.
            first = transfer.slices.start
            tree.subtrees = [
                Subtree(start, size, value.clone() if start >= first else value) for start, size, value in tree.subtrees
            ]
