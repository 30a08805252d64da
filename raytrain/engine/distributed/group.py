"""The process group of a run's workers, and the collectives that the engine uses."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, TypeVar

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from raytrain.engine.distributed.activity import ActivityTracker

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
        self._gloo = None  # None stands for the default group.
        if self.world_size > 1 and dist.get_backend() != "gloo":
            self._gloo = dist.new_group(backend="gloo", timeout=timeout)

    def owns(self, index: int) -> bool:
        """Returns whether the slice or lane with this index runs on this rank."""
        return index % self.world_size == self.rank

    def any(self, *flags: bool) -> list[bool]:
        """Returns for each flag whether any rank has set it."""
        if self.world_size == 1:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(votes, group=self._gloo)
        return [bool(vote) for vote in votes.tolist()]

    def barrier(self) -> None:
        self.any(True)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def broadcast_tensors(self, tensors: Iterable[Tensor], src: int = 0) -> None:
        """Overwrites the tensors with those of rank `src`, in one broadcast for each dtype."""
        if self.world_size > 1:
            tensors = list(tensors)
            flat = flatten(tensors)
            self.broadcast_flat(flat, src)
            unflatten_into(tensors, flat)

    def broadcast_flat(self, flat: Flat, src: int = 0) -> None:
        if self.world_size > 1:
            for vector in flat.values():
                dist.broadcast(vector.view(torch.uint8), src)

    def broadcast_object(self, value: T) -> T:
        """Returns rank 0's value on every rank."""
        values = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(values, 0, self._gloo)
        return values[0]

    def broadcast_bytes(self, content: bytes = b"") -> bytes:
        return self.broadcast_object(content)

    def broadcast_files(self, files: dict[str, bytes]) -> dict[str, bytes]:
        """Returns rank 0's files on every rank. They go one at a time, since pickling copies what it sends."""
        return {name: self.broadcast_bytes(files.get(name, b"")) for name in self.broadcast_object(list(files))}

    def all_gather_object(self, value: T) -> list[T]:
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self._gloo)
        return values

    def all_gather_tensors(self, tensors: dict[str, Tensor]) -> list[dict[str, Tensor]]:
        """Returns every rank's tensors on every rank, in host memory."""
        if self.world_size == 1:
            return [host_copy(tensors)]
        return [safetensors.torch.load(content) for content in self.all_gather_object(_to_bytes(tensors))]

    def all_gather_rows(self, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        """Takes tensors named ORDER/NAME from every rank, and concatenates those of each NAME, sorted by ORDER."""
        merged: dict[str, Tensor] = {}
        for tensors in self.all_gather_tensors(parts):
            merged |= tensors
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


def flatten(tensors: Iterable[Tensor]) -> Flat:
    """Copies the tensors into one vector for each dtype."""
    return {
        dtype: torch.cat([tensor.reshape(-1) for tensor in members]) for dtype, members in _by_dtype(tensors).items()
    }


def unflatten_into(tensors: Iterable[Tensor], flat: Flat) -> None:
    """Copies what `flatten` returned back into the tensors."""
    for dtype, members in _by_dtype(tensors).items():
        parts = flat[dtype].split([tensor.numel() for tensor in members])
        torch._foreach_copy_(members, [part.view_as(tensor) for part, tensor in zip(parts, members, strict=True)])


def host_copy(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Makes contiguous copies on the CPU, which share no memory, as safetensors requires."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def _by_dtype(tensors: Iterable[Tensor]) -> dict[torch.dtype, list[Tensor]]:
    by_dtype = defaultdict(list)
    for tensor in tensors:
        by_dtype[tensor.dtype].append(tensor.detach())
    return by_dtype


def _to_bytes(tensors: dict[str, Tensor]) -> bytes:
    """Serializes tensors for an object collective. A pickle would call torch.save for each of them."""
    return safetensors.torch.save(host_copy(tensors))
