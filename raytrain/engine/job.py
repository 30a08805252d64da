"""What a driver hands to its workers."""

import platform
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field

from raytrain.runs.attempts import DataOrigin
from raytrain.runs.checkpoints import StoredFile
from raytrain.runs.processes import Process
from raytrain.storage.records import Record
from raytrain.user_code.code import Code


class Job(Record):
    launch: str
    driver: Process
    config: dict[str, Any] = Field(repr=False)
    """It may hold credentials, and Ray records the text of what it is handed."""
    run: str
    """Absolute, like the data's location: workers start in other folders."""
    run_id: str
    data: DataOrigin
    slice_size: int
    schedule_steps: int
    folder: str
    """Where the command ran. It and the search path are relative where each node has its own copy."""
    search_path: list[str]
    code: Code = Field(Code(), repr=False)
    initial: dict[str, StoredFile] = {}
    """The files that `init` has put in the run folder."""


Request = Literal["stop", "regroup"]


@dataclass(frozen=True)
class WorkerContext:
    request: Callable[[], Request | None] = lambda: None
    """Both save at the next step. After `regroup` the run goes on with other workers, so it records no outcome."""
    node: str = field(default_factory=platform.node)
    reason: str | None = None
    """Why the workers before these ended."""
