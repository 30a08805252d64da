"""Every check that comes before step 1. Nothing is written until they have all passed and `Plan.begin` is called."""

import contextlib
import functools
import os
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from raytrain.config.checking import check_stored
from raytrain.config.data import SPLITS
from raytrain.config.importing import code_of
from raytrain.config.section import Custom
from raytrain.config.settings import Config
from raytrain.data.store import DataStore, Prepared
from raytrain.engine.job import Job
from raytrain.engine.progress import STATE_FILE, Progress
from raytrain.errors import InputError
from raytrain.launch.changes import NEW_RUN, describe, differences, require_resumable, training_changes
from raytrain.launch.job_folder import as_workers_see, job_folder
from raytrain.launch.on_ray.preparing import parallel_map
from raytrain.launch.rehearsal import Rehearsal, rehearse
from raytrain.modules.code import Code
from raytrain.modules.importer import importable
from raytrain.runs.attempts import AttemptRecord, DataOrigin
from raytrain.runs.code import CODE_FILE, CodeRecord, keep_code
from raytrain.runs.folder import RunFolder, RunRecord
from raytrain.runs.initial import write_initial
from raytrain.runs.processes import Process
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


@dataclass(frozen=True)
class Plan:
    config: Config
    run: RunFolder
    history: History | None
    """None for a run that starts anew."""
    store: DataStore
    data: Prepared
    code: Code
    rehearsal: Rehearsal
    slice_size: int
    finished: bool

    def begin(self, launch: str, terminal: Terminal) -> Job:
        data = self.store.publish(self.data)
        record = self.history.record if self.history else self._create_run(terminal)
        if not record.schedule_steps and self.rehearsal.steps:  # It was first launched only to be evaluated.
            record.schedule_steps = self.rehearsal.steps
            (self.run.location / "run.json").write(record.to_bytes())
        keep_code(self.run.location, self.code)
        stored = self.config.stored_values()
        unneeded = ["init", "tracking", *["data"] * (not isinstance(self.config.data, Custom))]
        return Job(
            launch=launch,
            driver=Process.current(),
            # Ray may log the job. Workers read no source and reach no tracker, so they need neither's credentials.
            config={**self.config.values(), **{section: stored[section] for section in unneeded}},
            run=self.run.location.url,
            run_id=record.id,
            data=DataOrigin(location=data.dataset.location.url, stamp=data.stamp),
            slice_size=self.slice_size,
            schedule_steps=record.schedule_steps,
            folder=as_workers_see(os.getcwd(), job_folder() or "."),
            search_path=[as_workers_see(folder, os.getcwd()) for folder in self.config.folders],
            code=self.code,
            initial=write_initial(self.run.location, self.rehearsal.initial),
        )

    def _create_run(self, terminal: Terminal) -> RunRecord:
        if "run.json" in self.run.parts() or "attempts" in self.run.parts():
            terminal.note(f"Moved the earlier run to {self.run.set_aside()}.")
        record = RunRecord(
            id=uuid.uuid4().hex,
            created=time.time(),
            config=self.config.stored_values(),
            fingerprint=self.data.dataset.fingerprint,
            schedule_steps=self.rehearsal.steps,
        )
        self.run.create(record)
        return record


@contextlib.contextmanager
def planned(
    config: Config,
    workers: int,
    terminal: Terminal,
    fresh: bool = False,
    allow_change: bool = False,
    trial: bool = False,
) -> Iterator[Plan]:
    """A `trial` is planned as a new run, whatever the folder holds. The user's code imports during the block."""
    run, code = RunFolder(Location.of(config.run.dir)), code_of(config)
    history = _history(config, run, fresh)
    # A folder that never reached a checkpoint has nothing to protect.
    saved = history is not None and run.checkpoints.ever_saved()
    committed = history is not None and (history.live or saved)
    if history and committed and trial:
        if changes := training_changes(history.config, config):
            terminal.warn(f"{describe(run, changes)} So `raytrain train` would not simply resume it.")
        history, saved, committed = None, False, False
    if history and committed:
        require_resumable(run, history.config, config, allow_change)
        if run.location.is_local and not history.live:
            run.checkpoints.load_latest(lambda _: None)  # Rank 0 would also find that none is sound, but later.
        _warn_of_changed_code(run, code, terminal)
    store = DataStore(config, terminal.note, functools.partial(parallel_map, config, terminal.note))
    with importable(code, config.folders), _data(config, run, history if committed else None, store, terminal) as data:
        rehearsal = rehearse(config, data.dataset, run.checkpoints if saved else None, terminal)
        if history and not committed:
            is_same = (history.record.fingerprint, history.record.schedule_steps) == (
                data.dataset.fingerprint,
                rehearsal.steps,
            )
            history = history if is_same and not training_changes(history.config, config) else None
        finished = history is not None and _is_finished(config, run, rehearsal.batches_per_step)
        yield Plan(
            config,
            run,
            history,
            store,
            data,
            code,
            rehearsal,
            _slice_size(config, history, workers, terminal),
            finished,
        )


def _history(config: Config, run: RunFolder, fresh: bool) -> History | None:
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


@contextlib.contextmanager
def _data(
    config: Config, run: RunFolder, history: History | None, store: DataStore, terminal: Terminal
) -> Iterator[Prepared]:
    """A resume opens the data that it recorded, and needs the sources only if that is gone."""
    changes = differences(history.config, config) if history else {}
    renamed = {key: pair for key, pair in changes.items() if key.removeprefix("data.") in SPLITS}
    if history and not renamed:
        origin = history.last.data if history.last else None
        elsewhere = [Location(origin.location)] if origin else []
        if dataset := store.find(history.record.fingerprint, *elsewhere):
            stamp, changed = _current_stamp(config, origin.stamp if origin else None, dataset.fingerprint)
            if changed:
                terminal.warn(f"The data files {changed} since {run} started. It goes on with the data as it was.")
            yield Prepared(dataset, stamp)
            return
    with store.staged() as data:
        if history and data.dataset.fingerprint != history.record.fingerprint:
            cause = describe(run, renamed) or f"The files in data.train, valid or test have changed since {run} began."
            raise InputError(f"{cause} The data is not the same. {NEW_RUN}")
        yield data


def _current_stamp(config: Config, known: str | None, fingerprint: str) -> tuple[str | None, str | None]:
    """The stamp to record, and what has become of the sources. Remote ones may be out of reach by now."""
    if not all(Location.of(name).is_local for listed in config.data.sources().values() for name in listed):
        return known, None
    store = DataStore(config, lambda _: None)
    try:
        if store.stamp() == known:
            return known, None
        if store.is_large():  # Reading it all again to be sure would hold up the resume.
            return known, "have been changed, copied or touched"
    except InputError:
        return known, None
    # Files that were only copied or touched have a new stamp and the old content.
    with contextlib.suppress(InputError), store.staged() as current:
        if current.dataset.fingerprint == fingerprint:
            return current.stamp, None
    return known, "have changed"


def _warn_of_changed_code(run: RunFolder, code: Code, terminal: Terminal) -> None:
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


def _is_finished(config: Config, run: RunFolder, batches_per_step: int) -> bool:
    newest = run.attempts.newest()
    name = next((name for name, _ in run.checkpoints.committed()), None)
    if not newest or newest[0].state() != "finished" or not name or name != run.checkpoints.folders()[0]:
        return False
    try:
        progress = Progress.model_validate_json(run.checkpoints.load(name, STATE_FILE.__eq__).files[STATE_FILE])
        return progress.last_step(config, batches_per_step) == progress.step and bool(run.checkpoints.load(name))
    except DamagedError:
        return False


def _slice_size(config: Config, history: History | None, workers: int, terminal: Terminal) -> int:
    batch = config.train.batch_size
    recorded = history.last.slice_size if history and history.last else None
    size = min(batch, config.train.micro_batch_size or recorded or -(-batch // workers))
    if (slices := -(-batch // size)) < workers:
        terminal.warn(
            f"A batch of {batch} makes only {slices} slice{'s' * (slices > 1)} of {size}, so {workers - slices} of "
            f"{workers} workers will be idle. Lower train.micro_batch_size or cluster.workers."
        )
    return size
