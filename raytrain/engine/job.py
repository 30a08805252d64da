"""What a driver hands to its workers."""

from typing import Any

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
