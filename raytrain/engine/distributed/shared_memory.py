"""Finishes the tree's sum through shared memory, for a few CPU ranks on one Linux machine."""

import contextlib
import ctypes
import mmap
import os
import uuid

import torch
from torch import Tensor

from raytrain.engine.distributed.group import Group
from raytrain.engine.distributed.tree import Plan, Subtree, Tree

MAX_RANKS = 4  # Each rank reads all that every other has written, so more ranks are slower.
_MFD_CLOEXEC = 1


class SharedMemoryExchange:
    """Is an `Exchange` in which each rank writes its subtrees into a block that all can read, and adds them all up."""

    def __init__(self, blocks: list[Tensor], rank: int) -> None:
        # Updates take turns with the two halves of a block, so that a rank may write while another still reads.
        self._halves = list(zip(*(block.chunk(2) for block in blocks), strict=True))
        self._rank = rank
        self._offset = 0
        self._tensors: list[list[Subtree[Tensor]]] = []

    @classmethod
    def connect(cls, size: int, group: Group) -> "SharedMemoryExchange | None":
        """Makes room for `size` bytes from each rank. Returns None on all ranks if any of them cannot share memory."""
        if group.device.type != "cpu" or group.world_size > MAX_RANKS:
            return None
        blocks = _shared_blocks(2 * size, group)
        return cls(blocks, group.rank) if blocks else None

    def allocate(self, plan: Plan, size: int, dtype: torch.dtype) -> Tensor:
        most = max(map(len, plan))
        start = self._offset
        self._offset += most * size * dtype.itemsize
        by_rank: list[Tensor] = [half[start : self._offset].view(dtype).view(most, size) for half in self._halves[0]]
        subtrees = [
            Subtree(subtree.start, subtree.size, row)
            for of_rank, rows in zip(plan, by_rank, strict=True)
            for subtree, row in zip(of_rank, rows, strict=False)
        ]
        self._tensors.append(subtrees)
        return by_rank[self._rank][: len(plan[self._rank])]

    def send(self, plan: Plan, rows: Tensor) -> None:
        """Does nothing, since the rows already lie where the others will read them."""

    def receive(self) -> list[Tensor]:
        totals = [
            Tree(torch.add, subtrees).total() if len(subtrees) > 1 else subtrees[0].value.clone()
            for subtrees in self._tensors
        ]
        self._tensors = []
        self._offset = 0
        self._halves.reverse()
        return totals


def _shared_blocks(size: int, group: Group) -> list[Tensor] | None:
    """Maps a block for each rank. It has no name on any disk, and takes memory only where it is written."""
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
