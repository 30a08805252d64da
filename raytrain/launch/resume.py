"""What a run folder holds already, as a new command finds it."""

import ast
import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

from raytrain.config.checking import check_stored
from raytrain.config.comparing import Changes, differences
from raytrain.config.data import SPLITS, STORAGE_KEYS
from raytrain.config.section import Custom
from raytrain.config.settings import Config, show
from raytrain.data.files.sources import WEB
from raytrain.data.prepared.store import READER_VERSION, DataStore, Prepared
from raytrain.engine.progress import STATE_FILE, Progress
from raytrain.errors import InputError, StorageError
from raytrain.runs.attempts import AttemptRecord
from raytrain.runs.code import CODE_FILE, CodeRecord
from raytrain.runs.folder import RunFolder, RunRecord
from raytrain.runs.waiting import Waiting
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedError
from raytrain.tracking.terminal import Terminal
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


_FIXED = ("model.", "data.", "train.batch_size", "run.seed", "init.")
# A Dataset's arguments often hold a path, which differs on another machine.
_GUARDED = ("optimizer.", "task.", "data.args.", *(f"data.{split}." for split in SPLITS))
# The splits may be named differently, as long as their content is the same. That is checked by fingerprint.
_FREE = (*(f"data.{key}" for key in (*STORAGE_KEYS, *SPLITS)), "task.sample_tokens")

NEW_RUN = "Use a new run.dir, or pass --fresh to set the old run aside."


def ways_on(run: RunFolder) -> str:
    return f"{NEW_RUN} A new run can start from its weights, with init.source={run}."


def describe(run: RunFolder, changes: Changes) -> str:
    return "\n".join(
        f"{run} was trained with {key}={show(old)}, and this config says {show(new)}."
        for key, (old, new) in changes.items()
    )


def training_changes(old: Config, new: Config) -> Changes:
    """The changes that make a different model."""
    changes = differences(old, new)
    if not new.init.source and not new.init.vectors:  # It has done its work.
        changes = {key: pair for key, pair in changes.items() if not key.startswith("init.")}
    return {key: pair for key, pair in changes.items() if key.startswith(_FIXED + _GUARDED) and key not in _FREE}


def require_resumable(run: RunFolder, old: Config, new: Config, allow_change: bool) -> None:
    changes = training_changes(old, new)
    if fixed := {key: pair for key, pair in changes.items() if not key.startswith(_GUARDED)}:
        is_about_init = any(key.startswith("init.") for key in fixed)
        raise InputError(f"{describe(run, fixed)} {NEW_RUN if is_about_init else ways_on(run)}")
    if changes and not allow_change:
        raise InputError(
            f"{describe(run, changes)} To compare settings, give each a run.dir of its own. "
            "To go on with this run under the new ones, pass --allow-change."
        )


@dataclass(frozen=True)
class _Sources:
    """What has become of a run's source files."""

    stamp: str | None
    """The newest that is known to stand for the run's data."""
    change: str | None = None


@contextlib.contextmanager
def run_data(
    config: Config, run: RunFolder, history: History | None, store: DataStore, terminal: Terminal
) -> Iterator[Prepared]:
    """An interrupted run goes on with the data that it began on. A finished one stands only for unchanged files."""
    changes = differences(history.config, config) if history else {}
    renamed = {key: pair for key, pair in changes.items() if key.removeprefix("data.") in SPLITS}
    if history and not renamed:
        elsewhere = [Location(history.last.data.location)] if history.last else []
        if dataset := store.find(history.record.fingerprint, *elsewhere):
            sources = _examine(config, history, store, terminal)
            if sources.change and history.has_ended:
                raise InputError(f"{run} has finished, and its data files {sources.change}. {ways_on(run)}")
            if sources.change:
                terminal.warn(f"The data files {sources.change}. {run} goes on with the data that it began on.")
            yield Prepared(dataset, sources.stamp)
            return
    with store.staged() as data:
        if history and data.dataset.fingerprint != history.record.fingerprint:
            raise InputError(f"{describe(run, renamed) or _lost(run, store)} The data is not the same. {NEW_RUN}")
        yield data


def _examine(config: Config, history: History, store: DataStore, terminal: Terminal) -> _Sources:
    """Sources that are gone are no change: a run may have moved without them. Nothing slow holds up a resume."""
    known = history.last.data.stamp if history.last else None
    names = [name for listed in config.data.sources().values() for name in listed]
    if not history.has_ended and (isinstance(config.data, Custom) or any(name.startswith(WEB) for name in names)):
        return _Sources(known)
    try:
        if known and store.stamp() == known:
            return _Sources(known)
        if history.has_ended or not store.is_large():
            # Files that were only copied or touched have a new stamp and the old content.
            with store.staged() as current:
                if current.dataset.fingerprint == history.record.fingerprint:
                    return _Sources(current.stamp)
            if history.record.reader_version == READER_VERSION:
                return _Sources(known, "have changed")
    except StorageError as error:
        terminal.warn(f"The data files cannot be checked, so the run keeps the data that it began on. {error}")
        return _Sources(known)
    except InputError:
        pass
    # The rows cannot be compared, or another release read them. That leaves the files' times.
    return _Sources(known, "have been changed or copied" if store.was_written_since(history.record.created) else None)


def _lost(run: RunFolder, store: DataStore) -> str:
    return f"The prepared data of {run} is not in {store.location} (data.dir), and its files now give other rows."
