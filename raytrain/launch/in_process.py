"""Launchers whose worker is this process: alone, or as one of the ranks that torchrun or srun started."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING

import psutil

from raytrain.collector import collector_paused
from raytrain.config.settings import Config
from raytrain.engine.job import Job, WorkerContext
from raytrain.errors import TrainingError
from raytrain.launch.failures import WorkerFailure
from raytrain.launch.interrupts import Interrupts, sigterm_fatal
from raytrain.launch.launcher import Launcher
from raytrain.launch.machine import gpus_turned_off, idle_devices, unusable_gpus, usable_gpus
from raytrain.launch.slices import Slices, Slicing
from raytrain.runs.folder import RunFolder
from raytrain.storage.location import Location
from raytrain.tracking.terminal import Terminal

if TYPE_CHECKING:
    from raytrain.engine.distributed.group import Group


class LocalLauncher(Launcher):
    """Trains in this process, as the only worker."""

    group: "Group"

    @contextlib.contextmanager
    def ready(self, slicing: Slicing) -> Iterator[Slices]:
        from raytrain.engine.distributed.group import Group
        from raytrain.engine.runtime import local_device

        self.group = Group(local_device(self.config), alone=True)
        self._report_idle_gpus(1, "cluster.launcher=ray cluster.workers=auto")
        yield slicing(1)

    def run(self, job: Job) -> None:
        with collector_paused():
            from raytrain.engine.worker import run_attempt

        self.interrupts.deferred = True
        context = WorkerContext(lambda: "stop" if self.interrupts.requested() else None)
        self.printer = f"worker {self.group.rank}"
        try:
            run_attempt(job, self.group, context)
        except Exception as error:
            raise WorkerFailure.of(error, f"Worker {self.group.rank}").as_error() from error

    def _report_idle_gpus(self, workers_here: int, setting: str) -> None:
        wanted = self.config.cluster.gpus_per_worker
        gpus = usable_gpus()
        if wanted is None and (unusable := unusable_gpus()):
            self.terminal.warn(unusable)
        elif wanted == 0 and gpus:
            self.terminal.note(gpus_turned_off(gpus))
        elif gpus > workers_here:
            self.terminal.note(f"{idle_devices(gpus - workers_here, gpus, 'GPU')} {setting} would use more.")


class TorchrunLauncher(LocalLauncher):
    """Trains as one of torchrun's ranks. Rank 0 is also the driver, and the other ranks wait for its job."""

    def __init__(self, config: Config, terminal: Terminal, interrupts: Interrupts) -> None:
        super().__init__(config, terminal, interrupts)
        if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
            count = "auto" if config.cluster.workers == "auto" else config.cluster.max_workers
            example = f"torchrun --standalone --nproc-per-node {count} -m raytrain train CONFIG"
            raise config.mistake("cluster.launcher", f"is torchrun, but torchrun did not start this. Run: {example}")
        self.rank = int(os.environ["RANK"])
        self._world_size = int(os.environ["WORLD_SIZE"])
        self._local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._job_sent = False
        self._mid_attempt = False
        interrupts.echoed = True

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        import torch
        import torch.distributed as dist

        from raytrain.engine.distributed.group import Group
        from raytrain.engine.runtime import local_device

        device = local_device(self.config, int(os.environ.get("LOCAL_RANK", self.rank)))
        own_gpu = device.type == "cuda" and self._local_world_size <= torch.cuda.device_count()
        timeout = self.config.cluster.collective_timeout
        with contextlib.ExitStack() as cleanup:
            with sigterm_fatal():  # A rank that the same signal has ended never comes.
                if not dist.is_initialized():
                    _join_process_group("nccl" if own_gpu else "gloo", timeout)
                    cleanup.callback(self._leave_process_group)
                self.group = Group(device, timeout=timeout)
                # From here on rank 0 decides: it sends no job, or all ranks stop at their first vote.
                self.interrupts.deferred = self.rank > 0
            cleanup.callback(self._release_waiting_ranks)
            yield

    @contextlib.contextmanager
    def ready(self, slicing: Slicing) -> Iterator[Slices]:
        slices = slicing(self._world_size)
        slices.warn_of_idle_workers(self._world_size, self.terminal.warn)
        by_srun = "SLURM_STEP_ID" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ
        setting = "A higher --ntasks-per-node" if by_srun else "torchrun --nproc-per-node gpu"
        self._report_idle_gpus(self._local_world_size, setting)
        yield slices

    def run(self, job: Job) -> None:
        self.interrupts.deferred = True
        if self._hand_over(job.to_bytes()):
            self._attempt(job)

    def follow_rank_0(self) -> None:
        """Receives the job from rank 0 and trains it, which is all that the other ranks do."""
        if content := self._hand_over(b""):
            job = Job.model_validate_json(content)
            self.terminal.log.keep_in(RunFolder(Location(job.run)), job.first_attempt)
            self._attempt(job)

    def _hand_over(self, job: bytes) -> bytes:
        """Returns rank 0's job on every rank, or nothing if it has none."""
        self._job_sent = True
        try:
            return self.group.broadcast_object(job)
        except RuntimeError as error:
            if self.interrupts.requested():
                return b""
            raise TrainingError(f"Worker {self.rank} lost contact with another before training:\n{error}") from None

    def _attempt(self, job: Job) -> None:
        self._mid_attempt = True
        super().run(job)
        self._mid_attempt = False

    def _leave_process_group(self) -> None:
        import torch.distributed as dist

        # After a failure the others are in a collective, and NCCL would wait for them before the error is shown.
        if not self._mid_attempt:
            dist.destroy_process_group()

    def _release_waiting_ranks(self) -> None:
        """Lets the other ranks leave quietly if no job comes, so that rank 0's message is the only one."""
        if self.rank == 0 and not self._job_sent:
            with contextlib.suppress(TrainingError):
                self._hand_over(b"")


def _join_process_group(backend: str, timeout: timedelta) -> None:
    """Joins the ranks that torchrun's variables describe, on the interface by which they reach rank 0's host."""
    import torch.distributed as dist
    from torch.distributed.rendezvous import rendezvous

    from raytrain.engine.distributed.interface import use_interface_towards

    store, rank, world_size = next(rendezvous("env://", timeout=timeout))
    address = str(socket.getaddrinfo(os.environ["MASTER_ADDR"], None)[0][4][0])
    is_here = _is_own(address)
    store.set(f"raytrain/master/{rank}", "" if is_here else address)
    if is_here:  # A host's own name may give 127.0.1.1, so it asks by which address the others know it.
        seen = (store.get(f"raytrain/master/{other}").decode() for other in range(world_size))
        address = next(filter(None, seen), address)
    use_interface_towards(address)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)


def _is_own(address: str) -> bool:
    own = {each.address for addresses in psutil.net_if_addrs().values() for each in addresses}
    return address in own or ipaddress.ip_address(address).is_loopback
