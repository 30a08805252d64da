"""Tells the driver what went wrong on a worker: the error that it raised, or the line where it is stuck."""

import gc
import os
import sys
import sysconfig
import traceback
from dataclasses import dataclass
from pathlib import Path

from raytrain.errors import InputError, RaytrainError, StorageError, TrainingError
from raytrain.redaction import redact

_MEMORY_ADVICE = (
    "Lower train.micro_batch_size, which leaves the batch as it is. If that is not enough, set "
    "train.activation_checkpointing=true or train.shard_model=true, or raise cluster.gpu_memory_fraction. "
    "`raytrain check` says what would fit."
)
_OWN_CODE = tuple(str(Path(__file__).parents[1] / layer) for layer in ("launch", "engine", "user_dataset"))
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")


@dataclass(eq=False)
class WorkerFailure(Exception):
    """A worker's error as strings and flags, so that the driver needs none of the worker's classes to read it."""

    message: str
    kind: str = ""
    step: int | None = None
    bad_input: bool = False
    in_collective: bool = False
    """Whether a collective raised it, in which case another worker's end may be the cause."""
    retryable: bool = False
    """Whether a faulty machine raises this kind too. Any other would come back, since a run is deterministic."""

    def __post_init__(self) -> None:
        self.message = redact(self.message)  # Ray logs it.
        self.args = (self.message,)

    @classmethod
    def of(cls, error: Exception, worker: str, step: int | None = None) -> "WorkerFailure":
        """Classifies an error by its type, and by the code that raised it. Its text is kept whole."""
        import torch

        from raytrain.engine.runtime import is_out_of_memory

        if isinstance(error, StorageError):
            return cls(f"{worker}: {error}")
        if isinstance(error, RaytrainError):
            return cls(str(error), bad_input=isinstance(error, InputError))
        kind = type(error).__name__
        text = "".join(traceback.format_exception_only(error)).rstrip()
        if is_out_of_memory(error):
            return cls(
                f"{worker} ran out of memory. {_MEMORY_ADVICE}\n{text}", "OutOfMemoryError", step, retryable=True
            )
        frames = _frames_below_the_engine(error)
        if isinstance(error, torch.distributed.DistBackendError):  # NCCL has this one type for all that goes wrong.
            return cls(f"{worker} failed in a collective:\n{text}", kind, step, in_collective=True, retryable=True)
        if _is_lost_peer(error, frames):
            message = f"{worker} lost contact with another worker:\n{text}"
            return cls(message, kind, step, in_collective=True, retryable=True)
        trace = "".join(traceback.format_list(frames))
        retryable = isinstance(error, RuntimeError | OSError | MemoryError)
        return cls(f"{worker} failed:\n{trace}{text}", kind, step, retryable=retryable)

    def as_error(self) -> RaytrainError:
        return InputError(self.message) if self.bad_input else TrainingError(self.message)


def _frames_below_the_engine(error: Exception) -> list[traceback.FrameSummary]:
    """Returns the error's frames, without those that only lead from the launcher to the task."""
    frames = traceback.extract_tb(error.__traceback__)
    last_own = max((index for index, frame in enumerate(frames) if frame.filename.startswith(_OWN_CODE)), default=0)
    return frames[last_own + 1 :] or frames[-1:]


def _is_lost_peer(error: Exception, frames: list[traceback.FrameSummary]) -> bool:
    """Recognises a lost peer. gloo raises a plain RuntimeError, from a collective that the engine called."""
    import torch

    if isinstance(error, torch.distributed.DistError):
        return True
    if not isinstance(error, RuntimeError) or not frames:
        return False
    home = Path(torch.__file__).parent
    files = [Path(frame.filename) for frame in frames]
    collectives = (home / "distributed" / "distributed_c10d.py", home / "nn" / "parallel" / "distributed.py")
    if any(file.is_relative_to(home / "distributed" / "fsdp") for file in files):  # It gathers within the task's code.
        return files[-1].is_relative_to(home / "distributed") and "gloo" in str(error)
    return files[-1] in collectives and all(file.is_relative_to(home) for file in files)


def current_line(thread: int) -> str:
    """Returns a running thread's innermost line outside installed libraries, or else its innermost of all."""
    # In Python 3.11 a collection can begin, and let that thread run on, while one of its frames is half read.
    # The process then crashes.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        frame = sys._current_frames().get(thread)
        stack = list(traceback.walk_stack(frame)) if frame else []
    finally:
        if was_enabled:
            gc.enable()
    if not stack:
        return ""
    own = [(frame, line) for frame, line in stack if not frame.f_code.co_filename.startswith(_LIBRARIES)]
    frame, line = own[0] if own else stack[0]
    return f"{frame.f_code.co_name} ({os.path.basename(frame.f_code.co_filename)}:{line})"
