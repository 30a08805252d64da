"""The rules of a resume: what a run folder holds, and which changes to its settings, code and data it accepts."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

from raytrain.config.checking import check_stored
from raytrain.config.data import SPLITS, STORAGE_KEYS
from raytrain.config.section import Custom
from raytrain.config.settings import Changes, Config, differences, scoring_changes, show
from raytrain.data.files.hub import HUB
from raytrain.data.files.sources import WEB
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.store import READER_VERSION, DataStore, Prepared
from raytrain.engine.progress import STATE_FILE, Progress
from raytrain.errors import InputError, StorageError
from raytrain.runs.attempts import AttemptRecord
from raytrain.runs.code import CODE_FILE, CodeRecord
from raytrain.runs.driver_heartbeat import live_driver
from raytrain.runs.folder import SWEEP_FILE, RunFolder, RunRecord
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedError
from raytrain.tracking.terminal import Terminal
from raytrain.user_code.code import Code

# The prefixes of the keys that a run can never change, and of those that it can with --allow-change.
# A Dataset's arguments often hold a path, which differs on another machine.
_FIXED = ("model.", "data.", "train.batch_size", "run.seed", "init.")
_GUARDED = (
    "optimizer.",
    "task.",
    "data.args.",
    "data.transform.",
    "data.resized_crop",
    *(f"data.{split}." for split in SPLITS),
)
# The splits may be named differently, as long as their content is the same. That is checked by fingerprint.
_FREE = (*(f"data.{key}" for key in (*STORAGE_KEYS, *SPLITS)), "data.skip_damaged", "task.sample_tokens")
# These choose which figures a finished run reports.
_REPORTING = ("eval.metric", "eval.mode", "eval.splits", "eval.final_splits")

NEW_RUN = "Use a new run.dir, or pass --fresh to set the old run aside."


@dataclass(frozen=True)
class ExistingRun:
    """The run that a command finds in its folder, and how the command's config differs from that run's."""

    folder: RunFolder
    record: RunRecord
    last_attempt: AttemptRecord | None
    config: Config
    """The latest settings that it was trained with."""
    changes: Changes
    training_changes: Changes
    """Those of the changes that make a different model."""
    is_live: bool
    has_ended: bool
    """Whether its last attempt reached the limit that it had then."""

    @classmethod
    def find(cls, config: Config, folder: RunFolder, fresh: bool) -> "ExistingRun | None":
        """Returns None if the command starts anew. Refuses a folder that it could not or must not write in."""
        _require_writable(config, folder.location)
        parts = folder.parts()
        if "run.json" not in parts and (folder.location / SWEEP_FILE).read():
            raise config.mistake("run.dir", f"is {folder}, which holds a sweep. Choose another folder.")
        if parts and "run.json" not in parts and not (fresh and "attempts" in parts):
            problem = f"is {folder}, which has {parts[0]} in it and no run.json."
            raise config.mistake("run.dir", f"{problem} Choose another folder, or restore that file.")
        attempt, last_attempt = folder.attempts.newest() or (None, None)
        state = attempt.state() if attempt else None
        is_live = state == "running" or live_driver(folder) is not None
        if fresh and is_live:
            raise InputError(
                f"{folder} is being trained. End that with `raytrain stop {folder}` before you pass --fresh."
            )
        if fresh or (record := folder.record()) is None:
            return None
        stored = check_stored((last_attempt or record).config, folder)
        changes = differences(stored, config)
        training_changes = {key: pair for key, pair in changes.items() if _affects_training(config, key)}
        return cls(folder, record, last_attempt, stored, changes, training_changes, is_live, state == "finished")

    @property
    def new_run_advice(self) -> str:
        return f"{NEW_RUN} A new run can start from its weights, with init.source={self.folder}."

    def describe(self, changes: Changes) -> str:
        return "\n".join(
            f"{self.folder} was trained with {key}={show(old)}, and this config says {show(new)}."
            for key, (old, new) in changes.items()
        )

    def is_finished(self, config: Config, batches_per_step: int) -> bool:
        """Returns whether it has ended at the config's last step, and its newest checkpoint is intact."""
        newest = self.folder.attempts.newest()
        checkpoints = self.folder.checkpoints
        name = next((name for name, _ in checkpoints.committed()), None)
        if not newest or newest[0].state() != "finished" or not name or name != checkpoints.folders()[0]:
            return False
        try:
            state = checkpoints.load(name, lambda file: file == STATE_FILE).files[STATE_FILE]
            progress = Progress.model_validate_json(state)
            return progress.last_step(config, batches_per_step) == progress.step and bool(checkpoints.check(name))
        except DamagedError:
            return False

    def require_same_config_file(self, config: Config, edited: list[str]) -> None:
        """Refuses another config of the same name, which gets the same default `run.dir`."""
        first = self.record.config_file
        current = config_file(config)
        if not config.has_default_run_dir or first is None or current in (None, first):
            return
        is_shipped = not os.path.splitext(first)[1]
        if (is_shipped or os.path.exists(first)) and (edited or self.changes):
            owner = f"the shipped config {first}" if is_shipped else first
            raise InputError(
                f"{self.folder} is the run of {owner}, and {current} only has the same name. "
                f"Give it a run.dir of its own, or set run.dir={self.folder} to go on with that run."
            )

    def require_compatible_settings(self, allow_change: bool) -> None:
        if fixed := {key: pair for key, pair in self.training_changes.items() if not key.startswith(_GUARDED)}:
            is_about_init = any(key.startswith("init.") for key in fixed)
            raise InputError(f"{self.describe(fixed)} {NEW_RUN if is_about_init else self.new_run_advice}")
        if self.training_changes and not allow_change:
            raise InputError(
                f"{self.describe(self.training_changes)} To compare settings, give each a run.dir of its own. "
                "To go on with this run under the new ones, pass --allow-change."
            )

    def require_same_code(self, edited: list[str]) -> None:
        if edited:
            raise InputError(
                f"{self.folder} has finished, and {', '.join(edited)} has changed since. {self.new_run_advice} "
                "To train on with the new code, raise train.steps or train.epochs and pass --allow-change."
            )

    def require_same_result(self, config: Config, edited: list[str]) -> None:
        """Refuses to report a finished run's figures as those of other code or settings."""
        self.require_same_code(edited)
        if self.training_changes:
            raise InputError(
                f"{self.describe(self.training_changes)} It has finished, so no step would use that. "
                f"Raise train.steps or train.epochs too. {self.new_run_advice}"
            )
        reporting = {key: pair for key, pair in self.changes.items() if key in _REPORTING}
        if changes := scoring_changes(self.config, config) | reporting:
            raise InputError(
                f"{self.describe(changes)} It has finished, so its figures are those of the old settings. "
                f"Give the new ones to `raytrain eval {self.folder}`, or raise train.steps or train.epochs."
            )


def config_file(config: Config) -> str | None:
    """Returns the config's path from the current folder, as the default `run.dir` is, so that both can move."""
    return os.path.relpath(config.file) if config.file and os.path.isabs(config.file) else config.file


def _affects_training(config: Config, key: str) -> bool:
    if key.startswith("init.") and not config.init.source and not config.init.vectors:
        return False  # `init` has done its work, so it may be left out.
    return key.startswith(_FIXED + _GUARDED) and key not in _FREE


def _require_writable(config: Config, location: Location) -> None:
    if not location.is_local:
        return
    while not os.path.exists(location.url):
        location = location.parent
    if not os.path.isdir(location.url) or not os.access(location.url, os.W_OK):
        raise config.mistake("run.dir", f"needs {location} to be a folder that you may write in. Choose another.")


@dataclass(frozen=True)
class SavedState:
    """How far a run's newest checkpoint has come, and with which code."""

    progress: Progress
    code: CodeRecord | None

    @classmethod
    def of(cls, run: ExistingRun) -> "SavedState | None":
        checkpoint = run.folder.checkpoints.load_latest(lambda _: None, lambda file: file in (STATE_FILE, CODE_FILE))
        if checkpoint is None:
            return None
        code = CodeRecord.model_validate_json(checkpoint.files[CODE_FILE]) if CODE_FILE in checkpoint.files else None
        if run.has_ended and run.last_attempt and run.last_attempt.code:
            code = run.last_attempt.code  # An attempt that only ran the final test has saved nothing.
        return cls(Progress.model_validate_json(checkpoint.files[STATE_FILE]), code)

    def edited_modules(self, folder: RunFolder, code: Code) -> list[str]:
        """Returns the modules that have changed since, other than in comments and layout."""
        if self.code is None or not code.sources or self.code.digest == code.digest:
            return []
        with contextlib.suppress(DamagedError):
            return code.changed_since(self.code.load(folder.location))
        return ["The code"]


@contextlib.contextmanager
def resumed_data(config: Config, run: ExistingRun, store: DataStore, terminal: Terminal) -> Iterator[Prepared]:
    """Yields the data that the run began on. A finished run is refused if its files have changed since."""
    renamed = {key: pair for key, pair in run.changes.items() if key.removeprefix("data.") in SPLITS}
    elsewhere = [Location(run.last_attempt.data.location)] if run.last_attempt else []
    dataset = None if renamed else store.find(run.record.fingerprint, *elsewhere)
    if dataset and not config.reads_in_place:
        # Reading a stream again would show little, and may take as long as an epoch.
        stamp, change = (None, None) if "train" in dataset.streams else _check_sources(config, run, store, terminal)
        if change and run.has_ended:
            raise InputError(f"{run.folder} has finished, and its data files {change}. {run.new_run_advice}")
        if change:
            terminal.warn(f"The data files {change}. {run.folder} goes on with the data that it began on.")
        yield Prepared(dataset, stamp)
        return
    with store.staged() as data:
        if data.dataset.fingerprint != run.record.fingerprint:
            if dataset and dataset.pieces:
                raise InputError(f"{_change_in_place(dataset, data.dataset, run)} {run.new_run_advice}")
            lost = (
                f"The prepared data of {run.folder} is not in {store.location} (data.dir), "
                "and its files now give other rows."
            )
            raise InputError(f"{run.describe(renamed) if renamed else lost} The data is not the same. {NEW_RUN}")
        yield data


def _change_in_place(old: Dataset, new: Dataset, run: ExistingRun) -> str:
    from raytrain.data.in_place.pieces import first_changed

    before, now = (each.manifest.summary["shards"] for each in (old, new))
    if before != now:
        return f"{run.folder} began on {before:,} shards, and there are now {now:,}. Name those that it began on."
    if (shard := first_changed(old, new)) is None:
        return f"data.transform or data.classes now describes the samples otherwise than when {run.folder} began."
    way_back = "Name the commit that it began on, as in NAME@COMMIT" if shard.url.startswith(HUB) else "Restore it"
    return f"{shard} has changed since it was counted for {run.folder}. {way_back} to go on."


def _check_sources(
    config: Config, run: ExistingRun, store: DataStore, terminal: Terminal
) -> tuple[str | None, str | None]:
    """Returns the newest stamp of the source files that stands for the run's data, and how they changed, if they did.

    Sources that are gone are no change, since a run may have moved without them. Nothing slow holds up a resume.
    """
    known = run.last_attempt.data.stamp if run.last_attempt else None
    is_on_the_web = any(name.startswith(WEB) for names in config.data.sources().values() for name in names)
    if not run.has_ended and (isinstance(config.data, Custom) or is_on_the_web):
        return known, None
    try:
        if known and store.stamp() == known:
            return known, None
        if run.has_ended or not store.is_large():
            # Files that were only copied or touched have a new stamp and the old content.
            with store.staged() as current:
                if current.dataset.fingerprint == run.record.fingerprint:
                    return current.stamp, None
            if run.record.reader_version == READER_VERSION:
                return known, "have changed"
    except StorageError as error:
        terminal.warn(f"The data files cannot be checked, so the run keeps the data that it began on. {error}")
        return known, None
    except InputError:
        pass
    # The rows cannot be compared, or another release read them. That leaves the files' times.
    return known, "have been changed or copied" if store.was_written_since(run.record.created) else None
