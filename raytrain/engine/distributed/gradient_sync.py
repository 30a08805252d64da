"""Adds up the gradients of a batch's slices across the ranks.

An update runs in rounds, and in each round every rank computes at most one slice. Floating-point sums depend on their
order, so under `train.exact` the slices are added in the order of their indices, whatever the number of ranks.
"""

import contextlib
import ctypes
import itertools
import mmap
import os
import uuid
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from raytrain.engine.distributed.group import Group

ComputeLoss = Callable[[], Tensor]

# Shared memory gains nothing for smaller gradients. And since each rank reads every other's, more ranks are slower.
_MIN_SHARED_BYTES = 1 << 19
_MAX_SHARING_RANKS = 4
_MFD_CLOEXEC = 1


class LocalSum:
    """Sums gradients on a single rank, where autograd itself adds the slices in order. The other sums extend it."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self.parameters = parameters

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def add(self, compute_loss: ComputeLoss | None, last: bool) -> None:
        """Runs one round: the forward and backward pass of this rank's slice, if it has one."""
        if compute_loss:
            loss = compute_loss()
            if loss.requires_grad and self.parameters:
                loss.backward(inputs=self.parameters)

    def total(self) -> list[Tensor]:
        """Returns the sum for each parameter. One that no slice used gets zeros, as it does under DDP."""
        return [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in self.parameters]

    def close(self) -> None:
        """Lets another sum take over the parameters."""


class AllReduceSum(LocalSum):
    """Accumulates on each rank and all-reduces in the last round, as DDP does. The order depends on the world size."""

    def __init__(self, parameters: list[nn.Parameter], group: Group) -> None:
        super().__init__(parameters)
        self._group = group
        self._reductions: list[Any] = []
        self._ddp = DistributedDataParallel(_LossModule(parameters), init_sync=False, gradient_as_bucket_view=True)
        self._ddp.register_comm_hook(None, self._comm_hook)

    def add(self, compute_loss: ComputeLoss | None, last: bool) -> None:
        with contextlib.nullcontext() if last else self._ddp.no_sync():
            self._backward(compute_loss)
        # Had DDP waited, a lost peer would look like a fault in the model's backward pass.
        while self._reductions:
            _wait(self._reductions.pop(0))

    def close(self) -> None:
        self._ddp._remove_autograd_hooks()

    def _backward(self, compute_loss: ComputeLoss | None) -> None:
        self._ddp(compute_loss).backward(inputs=self.parameters)

    def _comm_hook(self, _: None, bucket: GradBucket) -> Future[Tensor]:
        """Starts to send a bucket, and tells DDP that it is done, so that `add` is the one to wait."""
        if bucket.is_last():  # The buckets before it travel during the backward pass.
            self._group.tracker.begin("exchange")
        gradients = bucket.buffer()  # Each .grad is a view of it.
        self._send(gradients)
        done: Future[Tensor] = Future(devices=[gradients.device] if gradients.is_cuda else None)
        done.set_result(gradients)
        return done

    def _send(self, bucket: Tensor) -> None:
        # DDP's default hook divides by the world size first, which rounds unless that is a power of two.
        self._reductions.append(dist.all_reduce(bucket, async_op=True))


class OrderedSum(AllReduceSum):
    """Has each rank add up one shard of every bucket, in slice order.

    Each round is an all-to-all, and one all-gather of the shards ends the update.
    """

    def __init__(self, parameters: list[nn.Parameter], group: Group) -> None:
        super().__init__(parameters, group)
        self._transfers: list[tuple[Any, Tensor, Tensor]] = []
        self._shards: list[tuple[Tensor, Tensor]] = []
        """Each bucket, with the sum so far of this rank's shard of it."""
        # DDP rebuilds its buckets after the first round, which must not happen in the middle of a sum.
        self.add(None, last=True)

    def zero_grad(self) -> None:
        self._shards = []

    def add(self, compute_loss: ComputeLoss | None, last: bool) -> None:
        super().zero_grad()
        self._backward(compute_loss)
        for index, (transfer, bucket, received) in enumerate(self._transfers):
            _wait(transfer)
            terms = received.view(self._group.world_size, -1)  # (slices of this round, shard)
            if index == len(self._shards):
                self._shards.append((bucket, torch.zeros_like(terms[0])))
            for term in terms:
                self._shards[index][1].add_(term)
        self._transfers = []

    def total(self) -> list[Tensor]:
        for bucket, shard in self._shards:
            whole = shard.new_empty(self._group.world_size, len(shard))
            dist.all_gather(list(whole), shard)
            bucket.copy_(whole.flatten()[: len(bucket)])
        return super().total()

    def _send(self, bucket: Tensor) -> None:
        padded = nn.functional.pad(bucket, (0, -len(bucket) % self._group.world_size))
        received = torch.empty_like(padded)
        self._transfers.append((dist.all_to_all_single(received, padded, async_op=True), bucket, received))


class SharedSum(AllReduceSum):
    """Passes gradients through shared memory, on one machine. Every rank then adds up all slices, in order."""

    def __init__(self, parameters: list[nn.Parameter], group: Group, blocks: list[Tensor]) -> None:
        super().__init__(parameters, group)
        # Rounds take turns with the two halves of each block, so a rank may write the next while another still reads.
        halves = [block.view(torch.float32).chunk(2) for block in blocks]
        self._turns = itertools.cycle(zip(*halves, strict=True))
        self._earlier_rounds: list[Tensor] | None = None
        self.add(None, last=True)  # As in OrderedSum.

    def add(self, compute_loss: ComputeLoss | None, last: bool) -> None:
        self.zero_grad()
        self._gradients = next(self._turns)  # One flat gradient for each rank.
        self._buckets: list[Tensor] = []
        self._backward(compute_loss)
        self._group.barrier()
        sizes = [len(bucket) for bucket in self._buckets]
        terms: list[Any] = [gradient.split(sizes) for gradient in self._gradients]  # By slice, and then by bucket.
        if self._earlier_rounds:
            terms.insert(0, self._earlier_rounds)
        sums = self._buckets  # The last round's sum is the gradient. The next round would overwrite any other's there.
        if not last:
            sums = self._earlier_rounds or [torch.empty_like(bucket) for bucket in sums]
        for total, first, second, *rest in zip(sums, *terms, strict=True):
            torch.add(first, second, out=total)
            for term in rest:
                total.add_(term)
        self._earlier_rounds = None if last else sums

    def _send(self, bucket: Tensor) -> None:
        start = sum(map(len, self._buckets))
        self._gradients[self._group.rank][start : start + len(bucket)] = bucket
        self._buckets.append(bucket)


def gradient_sum(parameters: list[nn.Parameter], group: Group, slices: int, exact: bool) -> LocalSum:
    """Chooses the cheapest way to add up a batch of `slices` slices. All ranks must call it."""
    if group.world_size == 1 or not parameters:
        return LocalSum(parameters)
    if exact and all(parameter.dtype == torch.float32 for parameter in parameters):
        size = 2 * sum(parameter.nbytes for parameter in parameters)
        if blocks := _shared_blocks(size, group):
            return SharedSum(parameters, group, blocks)
    if exact and slices > 2:  # Two numbers and some zeros have the same sum in any order.
        return OrderedSum(parameters, group)
    return AllReduceSum(parameters, group)


class _LossModule(nn.Module):
    """Shows DDP only a phase's parameters, and runs the phase's whole loss inside one forward call."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(parameters)
        self._plain_list = parameters  # It is much faster to iterate.

    def forward(self, compute_loss: ComputeLoss | None) -> Tensor:
        loss = compute_loss() if compute_loss else self._plain_list[0].new_zeros(())
        return cast(Tensor, _UseAllParameters.apply(loss, *self._plain_list))  # type: ignore[no-untyped-call]


class _UseAllParameters(torch.autograd.Function):
    """Makes the backward pass visit every parameter, so that DDP never waits for one that a slice did not use."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0], *[None] * ctx.count


def _wait(collective: dist.Work) -> None:
    """Waits for an asynchronous collective, and gives gloo's plain RuntimeError a type.

    No frame of torch's is in this traceback, so nothing else would show that a peer was lost.
    """
    try:
        collective.wait()
    except dist.DistError:
        raise
    except RuntimeError as error:
        raise dist.DistNetworkError(str(error)) from error


def _shared_blocks(size: int, group: Group) -> list[Tensor] | None:
    """Maps `size` bytes of shared memory for each rank. Returns None on all ranks if any of them cannot.

    The blocks have no name on any disk, so a kill leaves nothing behind.
    """
    if group.device.type != "cpu" or size < _MIN_SHARED_BYTES or group.world_size > _MAX_SHARING_RANKS:
        return None
    name = f"raytrain-{uuid.uuid4().hex}"
    own = None
    blocks = []
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(AttributeError, OSError):
            if os.environ.get("RAYTRAIN_SHARED_MEMORY") != "0":
                descriptor = _memfd_create(name)
                cleanup.callback(os.close, descriptor)
                os.ftruncate(descriptor, size)
                own = f"/proc/{os.getpid()}/fd/{descriptor}", name
        for path, expected_name in filter(None, group.all_gather_object(own)):
            with contextlib.suppress(OSError):
                if expected_name in os.readlink(path):  # On another machine, that path is another file or none.
                    with open(path, "r+b") as file:
                        blocks.append(torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8))
        (any_failed,) = group.any(len(blocks) < group.world_size)
    return None if any_failed else blocks


def _memfd_create(name: str) -> int:
    """Calls libc directly, as conda's builds of Python lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor
