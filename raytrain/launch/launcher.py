"""The base class of the launchers."""

import contextlib
from abc import ABC, abstractmethod
from typing import Any

from raytrain.config.settings import Config
from raytrain.engine.job import Job
from raytrain.launch.interrupts import Interrupts
from raytrain.launch.slices import Slices, Slicing
from raytrain.runs.logs import DRIVER
from raytrain.tracking.terminal import Terminal


class Launcher(ABC):
    """A way to start workers. The driver calls `opened`, perhaps `warm_up`, then `ready` and `run`."""

    def __init__(self, config: Config, terminal: Terminal, interrupts: Interrupts) -> None:
        self.config = config
        self.terminal = terminal
        self.interrupts = interrupts
        self.printer = DRIVER
        """What the log calls this process when its code prints."""

    def opened(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context that holds what the launcher needs for the whole command."""
        return contextlib.nullcontext()

    def warm_up(self, slicing: Slicing) -> None:  # noqa: B027
        """May begin what `ready` would wait for. The checks that follow may still refuse the run."""

    @abstractmethod
    def ready(self, slicing: Slicing) -> contextlib.AbstractContextManager[Slices]:
        """Reserves the workers' resources for the block. The run folder is not touched before this succeeds."""

    @abstractmethod
    def run(self, job: Job) -> None:
        """Trains the job, and returns when it has finished or stopped."""
