"""Finishes the tree's sum of flat tensors across the ranks, with collectives."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from raytrain.engine.distributed.group import Group, wait
from raytrain.engine.distributed.tree import Plan, additions_of


class Exchange(Protocol):
    """Carries the ranks' subtrees of some flat tensors, and gives every rank the sum of each.

    All ranks make the same calls in the same order: `allocate` and `send` for each tensor, and then `receive`.
    """

    def allocate(self, plan: Plan, size: int, dtype: torch.dtype) -> Tensor:
        """Returns the memory (this rank's subtrees, `size` or more) that the caller fills."""

    def send(self, plan: Plan, rows: Tensor) -> None: ...

    def receive(self) -> list[Tensor]:
        """Returns the sums of all that was sent since the last call. A barrier must come between the two."""


@dataclass
class _Transfer:
    """Holds one flat tensor on its way."""

    work: Any
    total: Tensor
    shards: Tensor | None = None
    """This rank's shard of every subtree (subtrees, shard), until they have been added."""
    plan: Plan = ()


class CollectiveExchange:
    """Has each rank add up one shard: an all-to-all brings it that shard of every subtree, and an all-gather follows.

    With one subtree on each rank, those two send as many bytes as an all-reduce.
    """

    def __init__(self, group: Group, ordered: bool) -> None:
        self._group = group
        self._ordered = ordered
        self._transfers: list[_Transfer] = []

    def allocate(self, plan: Plan, size: int, dtype: torch.dtype) -> Tensor:
        group = self._group
        return torch.empty(len(plan[group.rank]), size + -size % group.world_size, dtype=dtype, device=group.device)

    def send(self, plan: Plan, rows: Tensor) -> None:
        counts = [len(subtrees) for subtrees in plan]
        if self._ordered and sum(counts) > 2:  # Two numbers have the same sum in either order.
            transfer = self._start_all_to_all(plan, counts, rows)
        else:
            total = _sum_of_rows(rows)
            transfer = _Transfer(dist.all_reduce(total, async_op=True), total)
        if self._transfers:  # The one before has had this one's share of the backward pass in which to arrive.
            self._start_all_gather(self._transfers[-1])
        self._transfers.append(transfer)

    def receive(self) -> list[Tensor]:
        transfers = self._transfers
        self._transfers = []
        if transfers:
            self._start_all_gather(transfers[-1])
        for transfer in transfers:
            wait(transfer.work)
        return [transfer.total for transfer in transfers]

    def _start_all_to_all(self, plan: Plan, counts: list[int], rows: Tensor) -> _Transfer:
        ranks = self._group.world_size
        own, size = rows.shape
        by_rank = rows.view(own, ranks, size // ranks).transpose(0, 1).flatten(0, 1)  # (ranks * own, shard)
        shards = rows.new_empty(sum(counts), size // ranks)
        work = dist.all_to_all_single(shards, by_rank.contiguous(), counts, [own] * ranks, async_op=True)
        total = rows[0] if own == 1 else rows.new_empty(size)
        return _Transfer(work, total, shards, plan)

    def _start_all_gather(self, transfer: _Transfer) -> None:
        if transfer.shards is None:
            return
        wait(transfer.work)
        shards = transfer.shards.unbind()
        for pairs in additions_of(transfer.plan):
            torch._foreach_add_([shards[left] for left, _ in pairs], [shards[right] for _, right in pairs])
        parts = list(transfer.total.view(self._group.world_size, -1))
        transfer.work = dist.all_gather(parts, shards[0].clone(), async_op=True)
        transfer.shards = None


def _sum_of_rows(rows: Tensor) -> Tensor:
    if len(rows) == 0:
        return fill_with_nothing(rows.new_empty(rows.shape[1]))
    for row in rows[1:]:
        rows[0].add_(row)
    return rows[0]


def fill_with_nothing(tensor: Tensor) -> Tensor:
    """Fills a tensor with -0.0, which changes no bit of what it is added to. +0.0 would change -0.0."""
    return tensor.fill_(complex(-0.0, -0.0) if tensor.is_complex() else -0.0)
