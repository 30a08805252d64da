"""The Ray Train backend that joins the workers in a torch process group.

Ray's own would make the controller import torch, and destroy the group after a failure, which can hang under NCCL.
"""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray.train
from ray.train.backend import Backend, BackendConfig

from raytrain.collector import collector_paused

_store: Any = None
"""The rendezvous store, in rank 0's process."""


@dataclass
class ProcessGroupConfig(BackendConfig):
    """The settings of the process group. The trainer takes them in place of a `TorchConfig`."""

    backend: str
    timeout: timedelta

    @property
    def backend_cls(self) -> type[Backend]:
        return _ProcessGroupBackend


class _ProcessGroupBackend(Backend):
    """Sets up the process group. It tears nothing down, since Ray ends the workers' processes."""

    share_cuda_visible_devices = True  # NCCL reaches only the GPUs that it sees.

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        address, port = worker_group.execute(_prepare, backend_config)[0]
        worker_group.execute(_join, address, port, backend_config)


def import_engine() -> None:
    with collector_paused():
        import ray.train.torch  # noqa: F401

        import raytrain.engine.worker  # noqa: F401


def _prepare(config: ProcessGroupConfig) -> tuple[str, int]:
    """Imports torch, and on rank 0 opens the store and returns its address.

    The store is open before the others connect, since a rank that came too soon would sleep before it tried again.
    """
    global _store
    import_engine()
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    from raytrain.engine.distributed.interface import use_interface_towards

    address = ray.util.get_node_ip_address()
    use_interface_towards(address)
    if ray.train.get_context().get_world_rank() > 0:
        return address, 0
    port = 0
    descriptor = None
    if address.startswith("127."):  # By itself, the store would listen on every address.
        listener = socket.create_server((address, 0))
        port = listener.getsockname()[1]
        descriptor = listener.detach()
    _store = TCPStore(
        address, port, is_master=True, timeout=config.timeout, wait_for_workers=False, master_listen_fd=descriptor
    )
    return address, _store.port


def _join(address: str, port: int, config: ProcessGroupConfig) -> None:
    """Joins the process group, and sets the variables that torchrun would, as users' code may read them."""
    import torch
    from ray.train.torch import get_device
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    context: Any = ray.train.get_context()
    os.environ.update(
        MASTER_ADDR=address,
        MASTER_PORT=str(port),
        RANK=str(context.get_world_rank()),
        WORLD_SIZE=str(context.get_world_size()),
        LOCAL_RANK=str(context.get_local_rank()),
        LOCAL_WORLD_SIZE=str(context.get_local_world_size()),
        NODE_RANK=str(context.get_node_rank()),
    )
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # A collective that times out ends the worker.
    if (device := get_device()).type == "cuda":
        torch.cuda.set_device(device)
    torch.distributed.init_process_group(
        config.backend,
        store=_store or TCPStore(address, port, timeout=config.timeout),
        rank=context.get_world_rank(),
        world_size=context.get_world_size(),
        timeout=config.timeout,
    )
