"""Adds up the gradients of a batch's slices, on this rank and then across the ranks."""

import itertools
from collections import deque
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from raytrain.engine.distributed.buckets import Bucket, aligned_bytes, make_buckets
from raytrain.engine.distributed.exchange import CollectiveExchange, Exchange
from raytrain.engine.distributed.group import Group
from raytrain.engine.distributed.shared_memory import SharedMemoryExchange
from raytrain.engine.distributed.tree import Plan, Subtree, Tree, plan_of
from raytrain.errors import TrainingError

Gradients = dict[int, Tensor]
"""Gradients under their parameters' numbers, or the `~` of that if they are sparse. Unused parameters are left out."""
Agree = Callable[..., list[bool]]
"""Joins flags across the ranks, as `Group.any` does."""
Keep = Callable[[Hashable, Gradients], Gradients]
"""May move gradients into tensors that stay in place under a name, as `Replayer.kept` does."""


class OwnSum(NamedTuple):
    """Holds the sum of this rank's slices. It can be finished again after its tensors have got new values."""

    plan: Plan
    subtrees: list[Subtree[Gradients]]
    used: frozenset[int]
    sent: int
    """How many buckets have left during the backward pass. Their gradients are not in the subtrees."""


class GradientSum:
    """Leaves in each parameter's `grad` the sum over a batch's slices, or None if none of them used it.

    Each slice's gradients are taken from the parameters, and go into the tree. During a rank's last backward pass, a
    bucket is sent as soon as its gradients are ready. Buckets hold only parameters that some update has used. The
    slices' counts are added in the same way, as if they were the gradient of one more parameter.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        group: Group,
        slices: int,
        ordered: bool,
        copies: bool,
        keep: Keep = lambda _, gradients: gradients,
    ) -> None:
        """A full batch has `slices` slices. `copies` is for gradients whose memory the next slice overwrites."""
        self._count = torch.zeros((), device=group.device)
        self._parameters = [*parameters, self._count]
        self._keys = range(-len(self._parameters), len(self._parameters))
        self._group = group
        self._slices = slices
        self._ordered = ordered
        self._copies = copies
        self._keep = keep
        self._buckets: list[Bucket] = []
        self._bucketed: set[int] = set()
        self._exchange: Exchange = CollectiveExchange(group, ordered)
        self._watcher: _ReadyWatcher | None = None
        if group.world_size > 1:
            most_subtrees = 2 * slices.bit_length()
            size = most_subtrees * sum(map(aligned_bytes, self._parameters))
            if shared := SharedMemoryExchange.connect(size, group):
                self._exchange = shared
            else:
                self._watcher = _ReadyWatcher(self._parameters, self._send_ready)

    def begin(self, present: int, overlaps: bool = True) -> None:
        """Starts the sum of a batch that has this many slices. Unless it `overlaps`, only `finish` sends."""
        self._plan = self._plan_for(present)
        self._last = min(present, self._group.share(self._slices).stop) - 1
        self._overlaps = overlaps
        self._waiting: list[tuple[int, Gradients]] = []
        self._earlier: Tree[Gradients] = Tree(_add_in_place)
        """The sums of this rank's slices before its last."""
        self._unsent = deque(self._buckets)
        self._used: set[int] = set()
        self._index: int | None = None
        self.discard()

    def add(self, index: int, backward: Callable[[], None], count: Tensor, is_void: Tensor | None = None) -> None:
        """Runs a slice's backward pass, and takes the result. If `is_void` holds, its gradients count as zeros."""
        self._index = index
        self._is_void = is_void
        if index == self._last and self._watcher and self._overlaps:
            self.add_up()
            self._watcher.run(backward)
        else:
            backward()
        self._count.grad = count.to(self._count.dtype, copy=True)
        if index != self._last:
            self._waiting.append((index, self._take(self._keys)))

    def add_up(self) -> None:
        """Adds the gradients that wait to the tree, which frees memory. Their slices must have ended on the device."""
        while self._waiting:
            self._push(self._earlier, *self._waiting.pop(0))

    def discard(self) -> None:
        """Drops the gradients that the parameters hold."""
        for parameter in self._parameters:
            parameter.grad = None

    def own(self) -> OwnSum:
        """Ends this rank's own part of the sum."""
        self.add_up()
        subtrees = [
            Subtree(start, size, self._keep(("gradients", number), gradients))
            for number, (start, size, gradients) in enumerate(self._subtrees(self._keys))
        ]
        return OwnSum(self._plan, subtrees, frozenset(self._used), len(self._buckets) - len(self._unsent))

    def finish(self, own: OwnSum, agree: Agree, *flags: bool) -> tuple[Tensor, list[bool]]:
        """Completes the sum. Returns the batch's count, and for each of the caller's flags whether any rank has set it.

        It calls `agree` once, while the buckets travel, and so also learns which parameters any slice has used.
        """
        self._plan = own.plan
        rest = [Subtree(start, size, dict(gradients)) for start, size, gradients in own.subtrees]
        for bucket in self._buckets[own.sent :]:
            self._send(bucket, rest)
        if self._group.world_size == 1:
            joined = agree(*flags)
            totals = Tree(_add_in_place, rest).total()
        else:
            joined = agree(*flags, *(key in own.used for key in self._keys))
            used = set(itertools.compress(self._keys, joined[len(flags) :]))
            totals = self._receive(self._buckets, used)
            if new := {key for key in used if key >= 0} - self._bucketed:
                totals |= self._exchange_new(new, rest)
            if min(used) < 0:
                totals |= self._exchange_sparse(rest)
        for key in [key for key in totals if key < 0]:
            sparse = totals.pop(key).coalesce()
            totals[~key] = totals[~key].add_(sparse) if ~key in totals else sparse
        totals = self._keep(("gradients", 0), totals)
        count = totals.pop(self._keys[-1])
        for key, parameter in enumerate(self._parameters):
            parameter.grad = totals.get(key)
        return count, joined[: len(flags)]

    def _plan_for(self, present: int) -> Plan:
        ranks = self._group.world_size
        plan = plan_of(ranks, self._slices, present)
        return plan if self._ordered else plan_of(ranks, ranks, sum(map(bool, plan)))  # One term from each busy rank.

    def _take(self, keys: Iterable[int]) -> Gradients:
        """Moves the current slice's gradients out of their parameters."""
        gradients = {}
        for key in keys:
            parameter = self._parameters[max(key, ~key)]
            gradient = parameter.grad
            if gradient is not None and gradient.is_sparse == (key < 0):
                parameter.grad = None
                gradient = gradient.clone() if self._copies else gradient
                gradients[key] = gradient.coalesce() if key < 0 else gradient
        if self._is_void is not None:
            for gradient in gradients.values():
                values = gradient.values() if gradient.is_sparse else gradient
                values.masked_fill_(self._is_void, 0)
        self._used.update(gradients)
        return gradients

    def _push(self, tree: Tree[Gradients], index: int, gradients: Gradients) -> None:
        if self._ordered or not tree.subtrees:
            tree.push(index, 1, gradients)
        else:
            _add_in_place(tree.subtrees[0].value, gradients)

    def _subtrees(self, keys: Sequence[int]) -> list[Subtree[Gradients]]:
        """Adds the last slice's gradients under these keys to the earlier slices', and hands the result over."""
        if self._index is None:
            return []
        tree = Tree(_add_in_place)
        for start, size, gradients in self._earlier.subtrees:
            tree.push(start, size, _pop(gradients, keys))
        self._push(tree, self._index, self._take(keys))
        return tree.subtrees

    def _send_ready(self, ready: Container[int]) -> list[int]:
        """Sends buckets in their fixed order, so that every rank makes the same collectives. Returns their keys."""
        sent = []
        while self._unsent and all(key in ready for key in reversed(self._unsent[0].keys)):
            bucket = self._unsent.popleft()
            self._send(bucket, self._subtrees(bucket.keys))
            sent += bucket.keys
        return sent

    def _send(self, bucket: Bucket, subtrees: list[Subtree[Gradients]]) -> None:
        rows = self._exchange.allocate(self._plan, bucket.size, bucket.dtype)
        for row, subtree in zip(rows, subtrees, strict=True):
            bucket.fill(row, _pop(subtree.value, bucket.keys))
        self._exchange.send(self._plan, rows)

    def _receive(self, buckets: list[Bucket], used: set[int]) -> Gradients:
        totals: Gradients = {}
        for bucket, flat in zip(buckets, self._exchange.receive(), strict=True):
            totals |= bucket.views(flat)
        return {key: total for key, total in totals.items() if key in used}

    def _exchange_new(self, new: set[int], subtrees: list[Subtree[Gradients]]) -> Gradients:
        """Sums the gradients that are in no bucket yet, and gives them a place for later updates."""
        buckets = make_buckets(self._parameters, sorted(new))
        for bucket in buckets:
            self._send(bucket, subtrees)
        self._group.barrier()
        ready = self._group.broadcast_object(list(self._watcher.ready) if self._watcher else [])
        self._bucketed |= new
        order = dict.fromkeys(key for key in (*ready, *sorted(self._bucketed)) if key in self._bucketed)
        self._buckets = make_buckets(self._parameters, order)
        return self._receive(buckets, new)

    def _exchange_sparse(self, subtrees: list[Subtree[Gradients]]) -> Gradients:
        """Sums the sparse gradients, whose sizes differ from rank to rank, on the host."""
        on_host = [
            Subtree(start, size, {key: gradient.cpu() for key, gradient in gradients.items() if key < 0})
            for start, size, gradients in subtrees
        ]
        if not self._ordered:
            on_host = [Subtree(self._group.rank, 1, subtree.value) for subtree in on_host]
        totals = self._group.sum_subtrees(on_host, _add_in_place)
        return {key: total.to(self._group.device) for key, total in totals.items()}


class _ReadyWatcher:
    """Reports which gradients are complete while a backward pass runs.

    Under reentrant checkpointing, autograd may add to a gradient again after it has announced it. So reports begin only
    after one whole pass without that.
    """

    def __init__(self, parameters: list[Tensor], send: Callable[[Container[int]], list[int]]) -> None:
        """`send` gets the numbers that are ready, and returns those that it has now sent."""
        self.ready: dict[int, None] = {}
        """The numbers of the last pass's gradients, in the order in which they came."""
        self._unhooked = dict(enumerate(parameters))
        self._send = send
        self._is_running = False
        self._has_run = False
        self._has_repeats = False

    def run(self, backward: Callable[[], None]) -> None:
        for number in [number for number, parameter in self._unhooked.items() if parameter.requires_grad]:
            self._unhooked.pop(number).register_post_accumulate_grad_hook(partial(self._on_gradient, number))
        self.ready = {}
        self._sent: set[int] = set()
        self._is_running = True
        try:
            backward()
        finally:
            self._is_running = False
        self._has_run = True

    def _on_gradient(self, number: int, parameter: Tensor) -> None:
        if not self._is_running:
            return
        if number in self.ready:
            self._has_repeats = True
        if number in self._sent:
            raise TrainingError(
                "A parameter got a second gradient in one backward pass, after its first had been sent to the other "
                "workers. Call checkpoint() with use_reentrant=False."
            )
        self.ready[number] = None
        if self._has_run and not self._has_repeats:
            self._sent.update(self._send(self.ready))


def _add_in_place(left: Gradients, right: Gradients) -> Gradients:
    """Adds the right gradients to the left ones, whose memory it reuses."""
    dense = [key for key in right if key in left and key >= 0]
    if dense:
        torch._foreach_add_([left[key] for key in dense], [right[key] for key in dense])
    for key, gradient in right.items():
        if key not in left:
            left[key] = gradient
        elif key < 0:
            left[key] = (left[key] + gradient).coalesce()
    return left


def _pop(gradients: Gradients, keys: Iterable[int]) -> Gradients:
    return {key: gradients.pop(key) for key in keys if key in gradients}
