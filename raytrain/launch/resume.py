"""What a run folder holds already, as a new command finds it."""

import ast
import contextlib
import os
from dataclasses import dataclass

from raytrain.config.checking import check_stored
from raytrain.config.settings import Config
from raytrain.engine.progress import STATE_FILE, Progress
from raytrain.errors import InputError
from raytrain.runs.attempts import AttemptRecord
from raytrain.runs.code import CODE_FILE, CodeRecord
from raytrain.runs.folder import RunFolder, RunRecord
from raytrain.runs.waiting import Waiting
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedError
from raytrain.user_code.code import Code


@dataclass(frozen=True)
class History:
    """What the run folder holds."""

    record: RunRecord
    last: AttemptRecord | None
    config: Config
    """The latest that it was trained with."""
    live: bool
    has_ended: bool
    """Whether its last attempt reached the limit that it had then."""


@dataclass(frozen=True)
class Saved:
    """How far the newest checkpoint has come, and with which code."""

    progress: Progress
    code: CodeRecord | None

    @classmethod
    def of(cls, run: RunFolder, history: History) -> "Saved | None":
        checkpoint = run.checkpoints.load_latest(lambda _: None, (STATE_FILE, CODE_FILE).__contains__)
        if checkpoint is None:
            return None
        code = CodeRecord.model_validate_json(checkpoint.files[CODE_FILE]) if CODE_FILE in checkpoint.files else None
        if history.has_ended and history.last and history.last.code:
            code = history.last.code  # An attempt that only ran the final test has saved nothing.
        progress = Progress.model_validate_json(checkpoint.files[STATE_FILE])
        return cls(progress, code)

    def edited_modules(self, run: RunFolder, code: Code) -> list[str]:
        """Comments and layout are no edit."""
        if self.code is None or not code.sources or self.code.digest == code.digest:
            return []
        with contextlib.suppress(DamagedError):
            old = self.code.load(run.location)
            return [path for path in code.changed_since(old) if _syntax(old, path) != _syntax(code, path)]
        return ["The code"]


def _syntax(code: Code, path: str) -> str:
    text = code.sources.get(path, "")
    with contextlib.suppress(SyntaxError, ValueError):
        return ast.dump(ast.parse(text))
    return text


def read_history(config: Config, run: RunFolder, fresh: bool) -> History | None:
    _require_writable(config, run.location)
    parts = run.parts()
    if parts and "run.json" not in parts and not (fresh and "attempts" in parts):
        raise config.mistake(
            "run.dir",
            f"is {run}, which has {parts[0]} in it and no run.json. Choose another folder, or restore that file.",
        )
    newest = run.attempts.newest()
    state = newest[0].state() if newest else None
    live = state == "running" or Waiting.of(run) is not None
    if fresh and live:
        raise InputError(f"{run} is being trained. End that with `raytrain stop {run}` before you pass --fresh.")
    if fresh or (record := run.record()) is None:
        return None
    last = newest[1] if newest else None
    return History(record, last, check_stored((last or record).config, run), live, state == "finished")


def _require_writable(config: Config, location: Location) -> None:
    if not location.is_local:
        return
    while not os.path.exists(location.url):
        location = location.parent
    if not os.path.isdir(location.url) or not os.access(location.url, os.W_OK):
        raise config.mistake("run.dir", f"needs {location} to be a folder that you may write in. Choose another.")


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
