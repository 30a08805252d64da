"""What a run folder holds already, as a new command finds it."""

import contextlib
import os
from dataclasses import dataclass

from raytrain.config.checking import check_stored
from raytrain.config.settings import Config
from raytrain.engine.progress import STATE_FILE, Progress
from raytrain.errors import InputError
from raytrain.modules.code import Code
from raytrain.runs.attempts import AttemptRecord
from raytrain.runs.code import CODE_FILE, CodeRecord
from raytrain.runs.folder import RunFolder, RunRecord
from raytrain.runs.waiting import Waiting
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedError
from raytrain.tracking.terminal import Terminal


@dataclass(frozen=True)
class History:
    """What the run folder holds."""

    record: RunRecord
    last: AttemptRecord | None
    config: Config
    """The latest that it was trained with."""
    live: bool


def read_history(config: Config, run: RunFolder, fresh: bool) -> History | None:
    _require_writable(config, run.location)
    parts = run.parts()
    if parts and "run.json" not in parts and not (fresh and "attempts" in parts):
        raise config.mistake(
            "run.dir",
            f"is {run}, which has {parts[0]} in it and no run.json. Choose another folder, or restore that file.",
        )
    newest = run.attempts.newest()
    live = (newest is not None and newest[0].state() == "running") or Waiting.of(run) is not None
    if fresh and live:
        raise InputError(f"{run} is being trained. End that with `raytrain stop {run}` before you pass --fresh.")
    if fresh or (record := run.record()) is None:
        return None
    last = newest[1] if newest else None
    return History(record, last, check_stored((last or record).config, run), live)


def _require_writable(config: Config, location: Location) -> None:
    if not location.is_local:
        return
    while not os.path.exists(location.url):
        location = location.parent
    if not os.path.isdir(location.url) or not os.access(location.url, os.W_OK):
        raise config.mistake("run.dir", f"needs {location} to be a folder that you may write in. Choose another.")


def warn_of_changed_code(run: RunFolder, code: Code, terminal: Terminal) -> None:
    checkpoint = run.checkpoints.load_latest(lambda _: None, CODE_FILE.__eq__) if code.sources else None
    if checkpoint and CODE_FILE in checkpoint.files:
        record = CodeRecord.model_validate_json(checkpoint.files[CODE_FILE])
        if record.digest != code.digest:
            changed = ["the code"]
            with contextlib.suppress(DamagedError):
                changed = code.changed_since(record.load(run.location))
            terminal.warn(
                f"{', '.join(changed)} changed since step {checkpoint.name.step}, and the run goes on with the new "
                f"code. The old is in {run.location / 'code' / record.digest}."
            )


def is_finished(config: Config, run: RunFolder, batches_per_step: int) -> bool:
    newest = run.attempts.newest()
    name = next((name for name, _ in run.checkpoints.committed()), None)
    if not newest or newest[0].state() != "finished" or not name or name != run.checkpoints.folders()[0]:
        return False
    try:
        progress = Progress.model_validate_json(run.checkpoints.load(name, STATE_FILE.__eq__).files[STATE_FILE])
        return progress.last_step(config, batches_per_step) == progress.step and bool(run.checkpoints.load(name))
    except DamagedError:
        return False
