"""The actor of a worker's process. It may first wait as a standby, with its imports done, to replace another."""

import contextlib
import importlib
import os
import sys
from dataclasses import dataclass
from typing import Any

import psutil
from ray.train.v2._internal.execution.worker_group import worker

from raytrain.collector import collector_paused
from raytrain.config.importing import custom_modules
from raytrain.config.settings import Config
from raytrain.engine.job import Job
from raytrain.launch.on_ray.backend import import_engine
from raytrain.launch.on_ray.coordinator import StartingWorker
from raytrain.launch.on_ray.internals import assume_gpus, memory_in_use
from raytrain.launch.on_ray.workers import STARTUP_HEARTBEAT
from raytrain.periodic import Periodic
from raytrain.storage.stores import STORES

_MODEL_LIBRARIES = ("transformers.modeling_utils", "peft")
_MAX_MEMORY_IN_USE = 0.8  # At 0.95, Ray would kill workers.
_EXIT_SECONDS = 10


@dataclass(frozen=True)
class Predecessor:
    """What a standby must know of the worker that it may replace."""

    pid: int
    created: float
    variables: dict[str, str]
    """Those that Ray sets from a worker's resources. Libraries read them once, perhaps as they are imported."""
    libraries: list[str]


class RayTrainWorker(worker.RayTrainWorker):
    """Ray Train's worker, which is heard from as soon as it starts. Ray titles the process by this class's name."""

    def __init__(self, is_standby: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._predecessor: psutil.Process | None = None
        self._memory_guard: Periodic | None = None
        if is_standby:
            type(self).__name__ = "Standby"

    def describe(self, job: Job) -> Predecessor:
        libraries = [store.library for store in STORES]
        config = Config.model_validate(job.config)
        if not custom_modules(config):  # A user's module may set them up before their import.
            libraries += _MODEL_LIBRARIES
        names = [name for name in list(os.environ) if name == "OMP_NUM_THREADS" or name.endswith("_VISIBLE_DEVICES")]
        variables = {name: os.environ[name] for name in names}
        in_use = [name for name in libraries if name in sys.modules]
        return Predecessor(os.getpid(), psutil.Process().create_time(), variables, in_use)

    def stand_by(self, predecessor: Predecessor, gpu_ids: list[str]) -> None:
        """Imports what a worker needs. It uses no GPU until it has one's place."""
        self._memory_guard = Periodic("memory", 1, _exit_if_memory_is_short).start()
        with contextlib.suppress(psutil.NoSuchProcess):
            if (process := psutil.Process(predecessor.pid)).create_time() == predecessor.created:
                self._predecessor = process
        os.environ.update(predecessor.variables)
        assume_gpus(gpu_ids)
        import_engine()
        with collector_paused():
            for name in predecessor.libraries:
                importlib.import_module(name)

    def begin(self, coordinator: Any, status: StartingWorker) -> None:
        """Becomes a worker. A standby first sees its predecessor gone, whose memory it is about to need."""
        type(self).__name__ = worker.RayTrainWorker.__name__
        STARTUP_HEARTBEAT.start(coordinator, status)
        if self._memory_guard:
            self._memory_guard.close()
        if self._predecessor:
            with contextlib.suppress(psutil.Error):
                self._predecessor.kill()
                self._predecessor.wait(_EXIT_SECONDS)


def _exit_if_memory_is_short() -> None:
    if memory_in_use() > _MAX_MEMORY_IN_USE:
        os._exit(0)
