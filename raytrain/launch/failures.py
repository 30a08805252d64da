"""A worker's error, in a form that survives the trip to the driver."""

import gc
import os
import re
import sys
import sysconfig
import traceback
from dataclasses import dataclass
from pathlib import Path

from raytrain.errors import InputError, RaytrainError, StorageError, TrainingError

_LOST_PEER = re.compile(r"gloo[/.:]|Connection (closed|reset)|NCCL|Broken pipe")
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory")
_LESS_MEMORY = (
    "Lower train.micro_batch_size, which leaves the batch as it is. If that is not enough, set "
    "train.activation_checkpointing=true or train.shard_optimizer=true, or raise cluster.gpu_memory_fraction."
)
_OWN_CODE = tuple(str(Path(__file__).parents[1] / layer) for layer in ("launch", "engine", "samples"))
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")


@dataclass(eq=False)
class WorkerFailure(Exception):
    """Only strings and flags, so that the driver needs none of the worker's classes to read it."""

    message: str
    kind: str = ""
    step: int | None = None
    bad_input: bool = False
    lost_peer: bool = False
    may_pass: bool = False
    """A fault of the machine raises these kinds too. Any other would come back, since a run is deterministic."""

    def __post_init__(self) -> None:
        self.args = (self.message,)

    @classmethod
    def of(cls, error: Exception, worker: str, step: int | None = None) -> "WorkerFailure":
        if isinstance(error, StorageError):
            return cls(f"{worker}: {error}")
        if isinstance(error, RaytrainError):
            return cls(str(error), bad_input=isinstance(error, InputError))
        if isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)):
            return cls(f"{worker} lost contact with another worker: {str(error).splitlines()[0]}", lost_peer=True)
        if isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)):
            cause = ". ".join(str(error).splitlines()[0].split(". ")[:2]).rstrip(".")
            return cls(f"{worker} ran out of memory: {cause}. {_LESS_MEMORY}", "OutOfMemoryError", step, may_pass=True)
        frames = traceback.extract_tb(error.__traceback__)
        # The frames that only lead from the launcher to the task say nothing of the fault.
        start = max((index for index, frame in enumerate(frames) if frame.filename.startswith(_OWN_CODE)), default=0)
        lines = traceback.format_list(frames[min(start + 1, len(frames) - 1) :])
        text = "".join([*lines, *traceback.format_exception_only(error)]).rstrip()
        may_pass = isinstance(error, RuntimeError | OSError | MemoryError)
        return cls(f"{worker} failed:\n{text}", type(error).__name__, step, may_pass=may_pass)

    def as_error(self) -> RaytrainError:
        return InputError(self.message) if self.bad_input else TrainingError(self.message)


def place_of(thread: int) -> str:
    """The innermost line of a running thread that is not in an installed library, or else its innermost."""
    # In Python 3.11 a collection can begin, and let that thread run on, while one of its frames is half read.
    # The process then crashes.
    collects = gc.isenabled()
    gc.disable()
    try:
        frame = sys._current_frames().get(thread)
        stack = list(traceback.walk_stack(frame)) if frame else []
    finally:
        if collects:
            gc.enable()
    own = [item for item in stack if not item[0].f_code.co_filename.startswith(_LIBRARIES)]
    for found, line in own or stack:
        return f"{found.f_code.co_name} ({os.path.basename(found.f_code.co_filename)}:{line})"
    return ""
