"""Memory that the CPU workers of one Linux machine all see. gloo would send their gradients through sockets."""

import contextlib
import ctypes
import mmap
import os
import uuid

import torch
from torch import Tensor

from raytrain.engine.distributed.group import Group

# Less gains nothing. And each worker reads every other's gradient, which more workers would make dearer than gloo.
_LEAST_BYTES, _MOST_WORKERS = 1 << 19, 4
_CLOSE_ON_EXEC = 1


def shared_bytes(size: int, group: Group) -> list[Tensor] | None:
    """A block for each rank, or None on all. They have no name on any disk, so a kill leaves nothing behind."""
    if group.device.type != "cpu" or size < _LEAST_BYTES or group.size > _MOST_WORKERS:
        return None
    name, own, blocks = f"raytrain-{uuid.uuid4().hex}", None, []
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(AttributeError, OSError):
            if os.environ.get("RAYTRAIN_SHARED_MEMORY") != "0":
                cleanup.callback(os.close, descriptor := _anonymous_file(name))
                os.ftruncate(descriptor, size)
                own = f"/proc/{os.getpid()}/fd/{descriptor}", name
        for path, expected in filter(None, group.gather_json(own)):
            with contextlib.suppress(OSError):
                if expected in os.readlink(path):  # On another machine, that path is another file or none.
                    with open(path, "r+b") as file:
                        blocks.append(torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8))
        return None if group.any(len(blocks) < group.size)[0] else blocks


def _anonymous_file(name: str) -> int:
    """Through libc, as conda's builds of Python lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor
