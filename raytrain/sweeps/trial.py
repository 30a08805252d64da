"""The process of one trial: an ordinary driver, which pauses at a rung and stops when the sweep's process is gone.

It reads its order as one line of standard input, and writes its report to the file that its argument names.
"""

import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any, Literal

from raytrain.config.checking import check
from raytrain.config.parsing import Origins
from raytrain.engine.progress import STATE_FILE, Progress
from raytrain.errors import NoRoomError, RaytrainError, StorageError, SupersededError
from raytrain.launch.driver import drive, pause_step
from raytrain.runs.folder import RunFolder
from raytrain.storage.location import Location
from raytrain.storage.records import Record
from raytrain.tracking.terminal import Terminal


class Order(Record):
    """What a trial is to train. It goes through a pipe, since it may hold credentials."""

    config: dict[str, Any]
    folders: list[str]
    sources: dict[str, str]
    share: float
    """How much of the run to train."""
    allow_change: bool


class Report(Record):
    """How a trial's process ended. Only `failed` is the fault of its settings or code."""

    outcome: Literal["reached", "stopped", "failed", "no room", "blocked", "killed"]
    error: str | None = None


def run(order: Order) -> Report:
    origins = Origins({(): order.config["run"]["dir"].rpartition("/")[2]}, folders=order.folders, sources=order.sources)
    try:
        config = check(order.config, origins)
        origins.places["run", "dir"] = "sweep"
        status = drive(config, False, order.allow_change, Terminal(quiet=True), order.share)
        has_reached = status.state == "finished" or _has_paused(RunFolder(Location.of(config.run.dir)), order.share)
    except KeyboardInterrupt:
        return Report(outcome="stopped")
    except NoRoomError as error:
        return Report(outcome="no room", error=str(error))
    except (StorageError, SupersededError) as error:
        return Report(outcome="blocked", error=str(error))
    except RaytrainError as error:
        return Report(outcome="failed", error=str(error))
    return Report(outcome="reached" if has_reached else "stopped")


def _has_paused(run: RunFolder, share: float) -> bool:
    """Whether it has been validated at its rung. A stop at that very step comes before the validation."""
    record = run.record()
    pause = pause_step(share, record.schedule_steps) if record else None
    checkpoint = run.checkpoints.load_latest(lambda _: None, STATE_FILE.__eq__) if pause else None
    if not pause or not checkpoint:
        return False
    progress = Progress.model_validate_json(checkpoint.files[STATE_FILE])
    return progress.step >= pause and progress.evaluation == "done"


def _stop_with_the_sweep() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    received = Order.model_validate_json(sys.stdin.buffer.readline())
    threading.Thread(target=_stop_with_the_sweep, daemon=True).start()
    Path(sys.argv[1]).write_bytes(run(received).to_bytes())
