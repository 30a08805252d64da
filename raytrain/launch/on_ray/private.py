"""A Ray instance for one command. It starts in a process of its own, while the driver checks the config and data."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import IO

import psutil

from raytrain.errors import TrainingError
from raytrain.launch.on_ray import internals


class PrivateRay:
    """Tells the head's process which resources to start with, and reads back its address."""

    def __init__(self, process: "subprocess.Popen[str]", log: IO[str]) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        self._to_head = process.stdin
        self._from_head = process.stdout
        self._log = log

    def start_for_tasks(self, cpus: int) -> None:
        self._start(cpus, 0, {})

    def start_for_training(self, workers: int, threads: int, gpus: int) -> None:
        # Ray starts a process for each of its CPUs at once, so it gets one for each worker and the controller.
        processes = workers + 1
        variables = {
            "RAY_enable_worker_prestart": "1",
            "RAY_worker_maximum_startup_concurrency": str(processes),
            "RAY_preload_python_modules": "raytrain.launch.on_ray.preload",
            "RAY_num_workers_soft_limit": str(processes),  # Or those that wait would be ended.
            "RAY_kill_worker_timeout_milliseconds": "100",  # It would wait 5 s for a SIGTERM that is not heeded.
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),  # Ray would set it after the imports.
        }
        self._start(processes, gpus, variables)

    def _start(self, cpus: int, gpus: int, variables: dict[str, str]) -> None:
        """Sends the head its resources, without waiting for it to start."""
        request = json.dumps({"cpus": cpus, "gpus": gpus, "variables": variables})
        with contextlib.suppress(BrokenPipeError):  # `address` says why.
            print(request, file=self._to_head, flush=True)

    def address(self) -> str:
        """Waits until the head has started, and returns its address."""
        if address := self._from_head.readline().strip():
            return address
        self._log.seek(0)
        cause = self._log.read().strip().rpartition("\n")[2] or "It was killed."
        raise TrainingError(f"Ray did not start on this machine: {cause}\ncluster.launcher=local trains without Ray.")


@contextlib.contextmanager
def private_ray() -> Iterator[PrivateRay]:
    """Starts the head's process. When the block ends, it kills Ray's processes and removes their files."""
    with contextlib.ExitStack() as cleanup:
        # Ray puts sockets in this folder, and a socket's path has about 100 bytes at most.
        short = tempfile.gettempdir() if len(tempfile.gettempdir()) < 25 else "/tmp"
        folder = tempfile.mkdtemp(prefix="ray-", dir=short)
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        log = cleanup.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
        command = [sys.executable, "-P", internals.__file__, folder]
        with _sigterm_blocked():
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True)
            cleanup.callback(_kill_tree, process)
        yield PrivateRay(process, log)


@contextlib.contextmanager
def _sigterm_blocked() -> Iterator[None]:
    """A process that starts in the block inherits the mask, as do its descendants, whatever handlers they install.

    Slurm and systemd send SIGTERM to every process, and Ray's must outlast the save that the driver then asks for.
    """
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _kill_tree(process: "subprocess.Popen[str]") -> None:
    """Kills the head and its descendants, which hold nothing that is worth the seconds of an orderly shutdown."""
    with contextlib.suppress(psutil.NoSuchProcess):
        head = psutil.Process(process.pid)
        for member in [head, *head.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.communicate()
