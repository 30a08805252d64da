"""Adds up the gradients of a batch's slices, across the workers."""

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

from raytrain.engine.distributed.group import Group, wait_for

Compute = Callable[[], Tensor]


class LocalSum:
    """On one worker autograd itself adds the slices in order."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self.parameters = parameters

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def close(self) -> None:
        """Lets another sum take over the parameters."""

    def add(self, compute: Compute | None, last: bool) -> None:
        """One round: the gradient of this worker's slice, if it has one."""
        if compute and (loss := compute()).requires_grad and self.parameters:
            loss.backward(inputs=self.parameters)

    def total(self) -> list[Tensor]:
        """The sum for each parameter. One that no slice used gets zeros, as it does under DDP."""
        return [torch.zeros_like(each) if each.grad is None else each.grad for each in self.parameters]


class AllReduceSum(LocalSum):
    """DDP's usual exchange. The order of its additions depends on the number of workers."""

    def __init__(self, parameters: list[nn.Parameter], group: Group) -> None:
        super().__init__(parameters)
        self._group = group
        self._reductions: list[Any] = []
        self._ddp = DistributedDataParallel(_WholeLoss(parameters), init_sync=False, gradient_as_bucket_view=True)
        self._ddp.register_comm_hook(None, self._bucket_ready)

    def close(self) -> None:
        self._ddp._remove_autograd_hooks()

    def add(self, compute: Compute | None, last: bool) -> None:
        with contextlib.nullcontext() if last else self._ddp.no_sync():
            self._ddp(compute).backward(inputs=self.parameters)
        # Had DDP waited, a lost peer would look like a fault in the model's backward pass.
        while self._reductions:
            wait_for(self._reductions.pop(0))

    def _bucket_ready(self, _: None, bucket: GradBucket) -> Future[Tensor]:
        if bucket.is_last():  # The buckets before it travel during the backward pass.
            self._group.tracker.begin("exchange")
        return self._exchange(bucket)

    def _exchange(self, bucket: GradBucket) -> Future[Tensor]:
        # The default hook divides by the number of workers first, which rounds unless that is a power of two.
        flat = bucket.buffer()  # Each .grad is a view of it.
        self._reductions.append(dist.all_reduce(flat, async_op=True))
        return _unchanged(flat)


class OrderedSum(AllReduceSum):
    """Each rank adds up its share of every bucket, in slice order. One all-gather ends the update."""

    def __init__(self, parameters: list[nn.Parameter], group: Group) -> None:
        self._workers = group.world_size
        self._arriving: list[tuple[Any, Tensor, Tensor]] = []
        self._shares: list[tuple[Tensor, Tensor]] = []
        super().__init__(parameters, group)
        # DDP lays its buckets out anew after the first round, which must not happen in the middle of a sum.
        self.add(None, last=True)

    def clear(self) -> None:
        self._shares = []

    def add(self, compute: Compute | None, last: bool) -> None:
        super().clear()
        self._ddp(compute).backward(inputs=self.parameters)
        for index, (transfer, bucket, received) in enumerate(self._arriving):
            wait_for(transfer)
            parts = received.view(self._workers, -1)  # (slices of this round, share)
            if index == len(self._shares):
                self._shares.append((bucket, torch.zeros_like(parts[0])))
            for part in parts:
                self._shares[index][1].add_(part)
        self._arriving = []

    def total(self) -> list[Tensor]:
        for bucket, share in self._shares:
            whole = share.new_empty(self._workers, len(share))
            dist.all_gather(list(whole), share)
            bucket.copy_(whole.flatten()[: len(bucket)])  # Each .grad is a view of its bucket.
        return super().total()

    def _exchange(self, bucket: GradBucket) -> Future[Tensor]:
        flat = bucket.buffer()
        sent = nn.functional.pad(flat, (0, -len(flat) % self._workers))
        received = torch.empty_like(sent)
        self._arriving.append((dist.all_to_all_single(received, sent, async_op=True), flat, received))
        return _unchanged(flat)


class SharedSum(AllReduceSum):
    """On one machine, each rank puts its slice's gradient where the others can read it, and adds up all in order."""

    def __init__(self, parameters: list[nn.Parameter], group: Group, blocks: list[Tensor]) -> None:
        # A round takes one half of each block. A rank may then write the next while another still reads the last.
        self._halves = itertools.cycle(zip(*(block.view(torch.float32).chunk(2) for block in blocks), strict=True))
        self._round, self._buckets = next(self._halves), list[Tensor]()
        self._earlier: list[Tensor] | None = None
        super().__init__(parameters, group)
        self.add(None, last=True)  # As in OrderedSum.

    def add(self, compute: Compute | None, last: bool) -> None:
        self.clear()
        self._round, self._buckets = next(self._halves), []
        self._ddp(compute).backward(inputs=self.parameters)
        self._group.barrier()
        sizes = [len(bucket) for bucket in self._buckets]
        terms = [*filter(None, [self._earlier]), *(gradient.split(sizes) for gradient in self._round)]
        sums = self._buckets if last else self._earlier or [torch.empty_like(each) for each in self._buckets]
        for total, (first, second, *rest) in zip(sums, zip(*terms, strict=True), strict=True):
            torch.add(first, second, out=total)
            for part in rest:
                total.add_(part)
        self._earlier = None if last else sums

    def _exchange(self, bucket: GradBucket) -> Future[Tensor]:
        flat, start = bucket.buffer(), sum(map(len, self._buckets))
        self._round[self._group.rank][start : start + len(flat)] = flat
        self._buckets.append(flat)
        return _unchanged(flat)


def _unchanged(bucket: Tensor) -> Future[Tensor]:
    done: Future[Tensor] = Future(devices=[bucket.device] if bucket.is_cuda else None)
    done.set_result(bucket)
    return done


def gradient_sum(parameters: list[nn.Parameter], group: Group, slices: int, exact: bool) -> LocalSum:
    if group.world_size == 1 or not parameters:
        return LocalSum(parameters)
    can_share = exact and all(each.dtype == torch.float32 for each in parameters)
    if can_share and (blocks := shared_bytes(2 * sum(each.nbytes for each in parameters), group)):
        return SharedSum(parameters, group, blocks)
    # Two numbers and some zeros have the same sum in any order.
    return (OrderedSum if exact and slices > 2 else AllReduceSum)(parameters, group)


class _WholeLoss(nn.Module):
    """Shows DDP only a phase's parameters, and keeps the phase's whole loss inside one forward."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(parameters)
        self._all = parameters

    def forward(self, compute: Compute | None) -> Tensor:
        loss = compute() if compute else self._all[0].new_zeros(())
        return cast(Tensor, _Reaching.apply(loss, *self._all))  # type: ignore[no-untyped-call]


class _Reaching(torch.autograd.Function):
    """Makes the backward pass visit every parameter, so that DDP never waits for one that a slice did not use."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0], *[None] * ctx.count


# Less gains nothing. And each worker reads every other's gradient, which more workers would make dearer than gloo.
_LEAST_BYTES, _MOST_WORKERS = 1 << 19, 4
_CLOSE_ON_EXEC = 1


def shared_bytes(size: int, group: Group) -> list[Tensor] | None:
    """A block for each rank, or None on all. They have no name on any disk, so a kill leaves nothing behind."""
    if group.device.type != "cpu" or size < _LEAST_BYTES or group.world_size > _MOST_WORKERS:
        return None
    name, own, blocks = f"raytrain-{uuid.uuid4().hex}", None, []
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(AttributeError, OSError):
            if os.environ.get("RAYTRAIN_SHARED_MEMORY") != "0":
                cleanup.callback(os.close, descriptor := _anonymous_file(name))
                os.ftruncate(descriptor, size)
                own = f"/proc/{os.getpid()}/fd/{descriptor}", name
        for path, expected in filter(None, group.all_gather_object(own)):
            with contextlib.suppress(OSError):
                if expected in os.readlink(path):  # On another machine, that path is another file or none.
                    with open(path, "r+b") as file:
                        blocks.append(torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8))
        return None if group.any(len(blocks) < group.world_size)[0] else blocks


def _anonymous_file(name: str) -> int:
    """Through libc, as conda's builds of Python lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor
