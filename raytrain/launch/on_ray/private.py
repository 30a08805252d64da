"""A Ray instance for one command. It starts in a process of its own, while the driver checks the config and data."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import psutil

from raytrain.errors import TrainingError


class PrivateRay:
    """The driver's end of `head.py`."""

    def __init__(self, process: "subprocess.Popen[str]", log: IO[str]) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        self._orders = process.stdin
        self._answers = process.stdout
        self._log = log

    def start_for_tasks(self, cpus: int) -> None:
        self._start(cpus, 0, {})

    def start_for_training(self, workers: int, threads: int, gpus: int) -> None:
        """Ray starts a process for each of its CPUs at once, so it gets one for each worker and the controller."""
        processes = workers + 1
        variables = {
            "RAY_enable_worker_prestart": "1",
            "RAY_worker_maximum_startup_concurrency": str(processes),
            "RAY_preload_python_modules": "raytrain.launch.on_ray.preload",
            "RAY_num_workers_soft_limit": str(processes),  # Or those that wait would be ended.
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),  # Ray would set it after the imports.
        }
        self._start(processes, gpus, variables)

    def _start(self, cpus: int, gpus: int, variables: dict[str, str]) -> None:
        """It does not wait."""
        order = json.dumps({"cpus": cpus, "gpus": gpus, "variables": variables})
        with contextlib.suppress(BrokenPipeError):  # `address` says why.
            print(order, file=self._orders, flush=True)

    def address(self) -> str:
        """Waits until it has started."""
        if address := self._answers.readline().strip():
            return address
        self._log.seek(0)
        cause = self._log.read().strip().rpartition("\n")[2] or "It was killed."
        raise TrainingError(f"Ray did not start on this machine: {cause}\ncluster.launcher=local trains without Ray.")


@contextlib.contextmanager
def private_ray() -> Iterator[PrivateRay]:
    with contextlib.ExitStack() as cleanup:
        # Ray puts sockets in this folder, and a socket's path has about 100 bytes at most.
        short = tempfile.gettempdir() if len(tempfile.gettempdir()) < 25 else "/tmp"
        folder = tempfile.mkdtemp(prefix="ray-", dir=short)
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        log = cleanup.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
        command = [sys.executable, "-P", str(Path(__file__).with_name("head.py")), folder]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True)
        cleanup.callback(_end, process)
        yield PrivateRay(process, log)


def _end(process: "subprocess.Popen[str]") -> None:
    """It holds nothing that is worth the seconds of an orderly end."""
    with contextlib.suppress(psutil.NoSuchProcess):
        head = psutil.Process(process.pid)
        for member in [head, *head.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.communicate()
