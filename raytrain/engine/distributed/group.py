"""The workers of a run. Decisions and bytes travel over gloo, so that no GPU waits for them."""

import json
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from raytrain.engine.distributed.activity import ActivityTracker

Flat = dict[torch.dtype, Tensor]


def flattened(tensors: Iterable[Tensor]) -> Flat:
    """Copies."""
    return {dtype: torch.cat([each.reshape(-1) for each in members]) for dtype, members in _by_type(tensors).items()}


def overwrite(tensors: Iterable[Tensor], flat: Flat) -> None:
    for dtype, members in _by_type(tensors).items():
        parts = flat[dtype].split([each.numel() for each in members])
        torch._foreach_copy_(members, [part.view(each.shape) for part, each in zip(parts, members, strict=True)])


def _by_type(tensors: Iterable[Tensor]) -> dict[torch.dtype, list[Tensor]]:
    by_type: dict[torch.dtype, list[Tensor]] = {}
    for tensor in tensors:
        by_type.setdefault(tensor.dtype, []).append(tensor.detach())
    return by_type


class Group:
    """This worker's place among the ranks, and the collectives between them."""

    def __init__(self, device: torch.device, alone: bool = False, timeout: timedelta | None = None) -> None:
        self.device, self.tracker = device, ActivityTracker(device)
        joined = dist.is_initialized() and not alone
        self.rank, self.world_size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        self._host = None
        if self.world_size > 1 and dist.get_backend() != "gloo":
            self._host = dist.new_group(backend="gloo", timeout=timeout)

    def owns(self, index: int) -> bool:
        return index % self.world_size == self.rank

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank has set it."""
        if self.world_size == 1:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(votes, group=self._host)
        return [bool(vote) for vote in votes.tolist()]

    def barrier(self) -> None:
        self.any(True)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def broadcast_tensors(self, source: int, tensors: Iterable[Tensor]) -> None:
        """Overwrites the tensors with that rank's."""
        if self.world_size > 1:
            tensors = list(tensors)
            overwrite(tensors, self.broadcast_flat(source, flattened(tensors)))

    def broadcast_flat(self, source: int, flat: Flat) -> Flat:
        for tensor in flat.values() if self.world_size > 1 else ():
            dist.broadcast(tensor.view(torch.uint8), source)
        return flat

    def broadcast_bytes(self, content: bytes = b"", source: int = 0) -> bytes:
        """The source's bytes, on every rank."""
        if self.world_size == 1:
            return content
        length = torch.tensor(len(content))
        dist.broadcast(length, source, group=self._host)
        buffer = bytearray(content if self.rank == source else int(length))
        if buffer:
            dist.broadcast(torch.from_numpy(np.frombuffer(buffer, np.uint8)), source, group=self._host)
        return content if self.rank == source else bytes(buffer)

    def broadcast_object(self, value: Any = None) -> Any:
        return json.loads(self.broadcast_bytes(json.dumps(value).encode()))

    def broadcast_files(self, files: dict[str, bytes]) -> dict[str, bytes]:
        return {name: self.broadcast_bytes(files.get(name, b"")) for name in self.broadcast_object(list(files))}

    def all_gather(self, content: bytes) -> list[bytes]:
        """Every rank's bytes, on every rank."""
        if self.world_size == 1:
            return [content]
        lengths = [torch.tensor(0) for _ in range(self.world_size)]
        dist.all_gather(lengths, torch.tensor(len(content)), group=self._host)
        longest = max(map(int, lengths))
        parts = [torch.empty(longest, dtype=torch.uint8) for _ in lengths]
        own = torch.frombuffer(bytearray(content.ljust(longest)), dtype=torch.uint8)
        dist.all_gather(parts, own, group=self._host)
        return [part[: int(length)].numpy().tobytes() for part, length in zip(parts, lengths, strict=True)]

    def gather(self, content: bytes) -> list[bytes]:
        """The other ranks' bytes, on rank 0 alone."""
        if self.rank:
            dist.send(torch.tensor(len(content)), 0, group=self._host)
            dist.send(torch.frombuffer(bytearray(content), dtype=torch.uint8), 0, group=self._host)
            return []
        parts = []
        for source in range(1, self.world_size):
            dist.recv(length := torch.tensor(0), source, group=self._host)
            dist.recv(part := torch.empty(int(length), dtype=torch.uint8), source, group=self._host)
            parts.append(part.numpy().tobytes())
        return parts

    def all_gather_object(self, value: Any) -> list[Any]:
        return [json.loads(part) for part in self.all_gather(json.dumps(value).encode())]

    def all_gather_tensors(self, tensors: dict[str, Tensor]) -> list[dict[str, Tensor]]:
        """Every rank's tensors, in host memory on every rank."""
        if self.world_size == 1:
            return [host_copy(tensors)]
        return [safetensors.torch.load(part) for part in self.all_gather(safetensors.torch.save(host_copy(tensors)))]

    def all_gather_rows(self, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        """From every rank's `PLACE/NAME`, each name's rows in the order of their places."""
        everyone = {key: rows for each in self.all_gather_tensors(parts) for key, rows in each.items()}
        by_name: dict[str, list[Tensor]] = {}
        for key in sorted(everyone):
            by_name.setdefault(key.partition("/")[2], []).append(torch.atleast_1d(everyone[key]))
        return {name: torch.cat(rows) for name, rows in by_name.items()}


def wait_for(collective: dist.Work) -> None:
    """gloo's errors have no type of their own, and no frame of torch's would show where this one came from."""
    try:
        collective.wait()
    except dist.DistError:
        raise
    except RuntimeError as error:
        raise dist.DistNetworkError(str(error)) from error


def host_copy(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies that training cannot change, and that share no memory, as safetensors requires."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
