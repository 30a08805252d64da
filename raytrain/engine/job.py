"""What a driver hands to its workers. Importing it does not import torch."""

import platform
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field

from raytrain.runs.attempts import DataOrigin, Process
from raytrain.runs.checkpoints import StoredFile
from raytrain.storage.records import Record
from raytrain.user_code.code import Code


class Job(Record):
    """Tells a worker all that it needs to train: the settings, and where the run, the data and the code are."""

    launch: str
    """Identifies the command that started the job. All of that command's attempts share it."""
    driver: Process
    job_id: str | None = None
    first_attempt: int = 1
    """The number that its first attempt will take."""
    config: dict[str, Any] = Field(repr=False)
    """It is left out of the repr, since it may hold credentials, and Ray records the repr of what it is handed."""
    run: str
    """The run folder. It is absolute, like the data's location, since workers start in other folders."""
    run_id: str
    data: DataOrigin
    sources: list[str] = Field([], repr=False)
    """The files that are read in place. Like `folder`, they are relative where each node has its own copy."""
    slice_size: int
    schedule_steps: int
    pause_step: int | None = None
    """The step after which the run validates, saves and stops, with its schedule as it is."""
    folder: str
    """Where the command ran. It and the search path are relative where each node has its own copy."""
    search_path: list[str]
    code: Code = Field(Code(), repr=False)
    initial: dict[str, StoredFile] = {}
    """The files that `init` has put in the run folder."""


Request = Literal["stop", "regroup"]


@dataclass(frozen=True)
class WorkerContext:
    """Connects a worker to the launcher that started it."""

    request: Callable[[], Request | None] = lambda: None
    """Says whether to save and leave. After `regroup` the run goes on with other workers, so it records no outcome."""
    node: str = field(default_factory=platform.node)
    reason: str | None = None
    """Why the workers before these ended."""
