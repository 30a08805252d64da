"""What the driver needs of a way to start workers."""

import contextlib
from abc import ABC, abstractmethod
from typing import Any

from raytrain.config.settings import Config
from raytrain.engine.job import Job
from raytrain.launch.interrupts import Interrupts
from raytrain.launch.slices import Slices, Slicing
from raytrain.tracking.terminal import Terminal


class Launcher(ABC):
    """A way to start workers."""

    def __init__(self, config: Config, terminal: Terminal, interrupts: Interrupts) -> None:
        self.config, self.terminal, self.interrupts = config, terminal, interrupts

    def opened(self) -> contextlib.AbstractContextManager[Any]:
        """Holds what lasts for the whole command."""
        return contextlib.nullcontext()

    def warm_up(self, slicing: Slicing) -> None:  # noqa: B027
        """May begin what `ready` would wait for. The checks that follow may still refuse the run."""

    @abstractmethod
    def ready(self, slicing: Slicing) -> contextlib.AbstractContextManager[Slices]:
        """Finds room for the workers, and holds it. The run folder is not touched before this succeeds."""

    @abstractmethod
    def run(self, job: Job) -> None:
        """Returns when the job has finished or stopped."""
