"""What the driver needs of a way to start workers."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator

from raytrain.config.settings import Config
from raytrain.engine.job import Job
from raytrain.launch.interrupts import Interrupts
from raytrain.tracking.terminal import Terminal


class Launcher(ABC):
    workers: int

    def __init__(self, config: Config, terminal: Terminal, interrupts: Interrupts) -> None:
        self.config, self.terminal, self.interrupts = config, terminal, interrupts

    @contextlib.contextmanager
    def ready(self) -> Iterator[None]:
        """Finds room for the workers, and holds it. The run folder is not touched before this succeeds."""
        yield

    @abstractmethod
    def run(self, job: Job) -> None:
        """Returns when the job has finished or stopped."""
