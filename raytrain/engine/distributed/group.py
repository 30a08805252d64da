"""The process group of a run's workers, and the collectives that the engine uses."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, TypeVar, cast

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from raytrain.engine.distributed.activity import ActivityTracker
from raytrain.engine.distributed.tree import Subtree, Tree, share_of

T = TypeVar("T")
Flat = dict[torch.dtype, Tensor]
"""Many tensors, joined into one vector for each dtype."""


class Group:
    """Holds this worker's rank, and runs collectives among all ranks. With one rank, they need no process group.

    Flags and objects travel over gloo, even where tensors use NCCL, so that no GPU waits for them.
    """

    def __init__(self, device: torch.device, alone: bool = False, timeout: timedelta | None = None) -> None:
        """`alone` ignores a process group that the caller has initialised."""
        self.device = device
        self.tracker = ActivityTracker(device)
        joined = dist.is_initialized() and not alone
        self.rank = dist.get_rank() if joined else 0
        self.world_size = dist.get_world_size() if joined else 1
        self._gloo = None
        if self.world_size > 1:  # A group of its own also keeps them from queueing behind the gradients.
            self._gloo = dist.new_group(backend="gloo", timeout=timeout)

    def share(self, count: int, in_turn: bool = False) -> range:
        """Returns the indices of this rank's slices or lanes, out of `count`: neighbours, unless taken `in_turn`."""
        return range(self.rank, count, self.world_size) if in_turn else share_of(self.rank, self.world_size, count)

    def any(self, *flags: bool) -> list[bool]:
        """Returns for each flag whether any rank has set it.

        It takes log2(W) rounds, each to a rank twice as far away. gloo's all-reduce would take 2W.
        """
        if self._gloo is None:
            return list(flags)
        known = torch.frombuffer(bytearray(flags), dtype=torch.bool)
        heard = torch.empty_like(known)
        for distance in self._distances():
            receiving = dist.irecv(heard, (self.rank - distance) % self.world_size, self._gloo)
            wait(dist.isend(known, (self.rank + distance) % self.world_size, self._gloo))
            wait(receiving)
            known |= heard
        return known.tolist()

    def barrier(self) -> None:
        self.any(True)

    def reduce_object(self, value: T, merge: Callable[[T, T], T]) -> T:
        """Merges the ranks' values in their order, in log2(W) rounds. Only rank 0 gets the whole result."""
        for distance in self._distances():
            if self.rank & distance:
                dist.send_object_list([value], self.rank - distance, self._gloo)
                break
            if self.rank + distance < self.world_size:
                received: list[Any] = [None]
                dist.recv_object_list(received, self.rank + distance, self._gloo)
                value = merge(value, received[0])
        return value

    def sum_subtrees(self, subtrees: list[Subtree[T]], add: Callable[[T, T], T]) -> T:
        """Finishes the tree's sum of objects in host memory, and returns it on every rank."""
        merged = self.reduce_object(subtrees, lambda left, right: Tree(add, left + right).subtrees)
        total: Any = Tree(add, merged).total() if self.rank == 0 else None
        return cast(T, self.broadcast_object(total))

    def broadcast_tensors(self, tensors: Iterable[Tensor], src: int = 0) -> None:
        """Overwrites the tensors with those of rank `src`, in one broadcast for each dtype."""
        if self.world_size > 1:
            tensors = list(tensors)
            flat = flatten(tensors)
            self.broadcast_flat(flat, src)
            unflatten_into(tensors, flat)

    def broadcast_flat(self, flat: Flat, src: int = 0) -> None:
        if self.world_size > 1:
            for work in [dist.broadcast(vector.view(torch.uint8), src, async_op=True) for vector in flat.values()]:
                wait(work)

    def broadcast_object(self, value: T) -> T:
        """Returns rank 0's value on every rank."""
        values = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(values, 0, self._gloo)
        return values[0]

    def broadcast_files(self, files: dict[str, bytes]) -> dict[str, bytes]:
        """Returns rank 0's files on every rank. They go one at a time, since pickling copies what it sends."""
        return {name: self.broadcast_object(files.get(name, b"")) for name in self.broadcast_object(list(files))}

    def broadcast_named(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns rank 0's tensors on every rank, whatever their names and shapes. Rank 0 keeps its own."""
        if self.world_size == 1:
            return tensors
        content = self.broadcast_object(_to_bytes(tensors) if self.rank == 0 else b"")
        return tensors if self.rank == 0 else safetensors.torch.load(content)

    def all_gather_object(self, value: T) -> list[T]:
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self._gloo)
        return values

    def all_gather_rows(self, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        """Takes tensors named ORDER/NAME from every rank, and concatenates those of each NAME, sorted by ORDER."""
        return self.broadcast_named(self.gather_rows(parts))

    def gather_rows(self, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        """Does the same, but only rank 0 gets all rows."""
        merged = self.gather_tensors(host_copy(parts))
        by_name = defaultdict(list)
        for key in sorted(merged):
            by_name[key.partition("/")[2]].append(torch.atleast_1d(merged[key]))
        return {name: torch.cat(rows) for name, rows in by_name.items()}

    def gather_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns on rank 0 its own tensors together with those of the other ranks, and elsewhere only a rank's own."""
        merged = dict(tensors)
        if self.rank > 0:
            dist.gather_object(_to_bytes(tensors), None, 0, self._gloo)
        elif self.world_size > 1:
            contents: list[Any] = [None] * self.world_size
            dist.gather_object(None, contents, 0, self._gloo)
            for content in contents[1:]:
                merged |= safetensors.torch.load(content)
        return merged

    def _distances(self) -> list[int]:
        return [1 << level for level in range((self.world_size - 1).bit_length())]


def wait(collective: Any) -> None:
    """Waits for an asynchronous collective, and gives gloo's plain RuntimeError a type.

    No frame of torch's is in this traceback, so nothing else would show that a peer was lost.
    """
    try:
        collective.wait()
    except dist.DistError:
        raise
    except RuntimeError as error:
        raise dist.DistNetworkError(str(error)) from error


def flatten(tensors: Iterable[Tensor]) -> Flat:
    """Copies the tensors into one vector for each dtype."""
    return {
        dtype: _flatten_dense_tensors(members) if len(members) > 1 else members[0].flatten().clone()
        for dtype, members in _by_dtype(tensors).items()
    }


def unflatten_into(tensors: Iterable[Tensor], flat: Flat) -> None:
    """Copies what `flatten` returned back into the tensors."""
    for dtype, members in _by_dtype(tensors).items():
        torch._foreach_copy_(members, _unflatten_dense_tensors(flat[dtype], members))


def host_copy(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Makes contiguous copies on the CPU, which share no memory, as safetensors requires."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def _by_dtype(tensors: Iterable[Tensor]) -> dict[torch.dtype, list[Tensor]]:
    by_dtype = defaultdict(list)
    for tensor in tensors:
        if tensor.numel():
            by_dtype[tensor.dtype].append(tensor.detach())
    return by_dtype


def _to_bytes(tensors: dict[str, Tensor]) -> bytes:
    """Serializes tensors for an object collective. A pickle would call torch.save for each of them."""
    return safetensors.torch.save(host_copy(tensors))
