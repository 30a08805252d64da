"""Every check that comes before step 1. Nothing is written until they have all passed and `Plan.begin` is called."""

import contextlib
import os
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from raytrain.collector import collector_paused
from raytrain.config.checking import check_stored
from raytrain.config.data import SPLITS
from raytrain.config.importing import extend_search_path
from raytrain.config.settings import Config
from raytrain.data.store import DataStore, Prepared
from raytrain.engine.job import Job
from raytrain.engine.progress import STATE_FILE, Progress
from raytrain.errors import InputError
from raytrain.launch.changes import NEW_RUN, describe, differences, require_resumable, training_changes
from raytrain.launch.job_folder import as_workers_see, job_folder
from raytrain.runs.attempts import AttemptRecord, DataOrigin
from raytrain.runs.folder import RunFolder, RunRecord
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
    slice_size: int
    steps: int
    finished: bool
    search_path: list[str]

    def begin(self, launch: str, terminal: Terminal) -> Job:
        data = self.store.publish(self.data)
        record = self.history.record if self.history else self._create_run(terminal)
        stored = self.config.stored_values()
        return Job(
            launch=launch,
            driver=Process.current(),
            # Ray may log the job. Workers read no source and reach no tracker, so they need neither's credentials.
            config={**self.config.values(), "data": stored["data"], "tracking": stored["tracking"]},
            run=self.run.location.url,
            run_id=record.id,
            data=DataOrigin(location=data.dataset.location.url, stamp=data.stamp),
            slice_size=self.slice_size,
            schedule_steps=record.schedule_steps,
            folder=as_workers_see(os.getcwd(), job_folder() or "."),
            search_path=[as_workers_see(folder, os.getcwd()) for folder in self.search_path],
        )

    def _create_run(self, terminal: Terminal) -> RunRecord:
        if "run.json" in self.run.parts() or "attempts" in self.run.parts():
            terminal.note(f"Moved the earlier run to {self.run.set_aside()}.")
        record = RunRecord(
            id=uuid.uuid4().hex,
            created=time.time(),
            config=self.config.stored_values(),
            fingerprint=self.data.dataset.fingerprint,
            schedule_steps=self.steps,
        )
        self.run.create(record)
        return record


@contextlib.contextmanager
def planned(config: Config, workers: int, fresh: bool, allow_change: bool, terminal: Terminal) -> Iterator[Plan]:
    run = RunFolder(Location.of(config.run.dir))
    history = _history(config, run, fresh)
    # A folder that never reached a checkpoint has nothing to protect.
    committed = history is not None and (history.live or run.checkpoints.ever_saved())
    if history and committed:
        require_resumable(run, history.config, config, allow_change)
        if run.location.is_local and not history.live:
            run.checkpoints.load_latest(lambda _: None)  # Rank 0 would also find that none is sound, but later.
    store = DataStore(config, terminal.note)
    with _data(config, run, history if committed else None, store, terminal) as data:
        same_data = history is not None and history.record.fingerprint == data.dataset.fingerprint
        if history and not committed and (not same_data or training_changes(history.config, config)):
            history = None
        search_path = list(dict.fromkeys([*config.folders, os.getcwd()]))
        extend_search_path(search_path)
        per_epoch, per_step = _try_building(config, data)
        steps = Progress(batches_per_epoch=per_epoch).last_step(config.train, per_step)
        if history and not committed and steps != history.record.schedule_steps:
            history = None
        finished = history is not None and _is_finished(config, run, per_step)
        slice_size = _slice_size(config, history, workers, terminal)
        yield Plan(config, run, history, store, data, slice_size, steps, finished, search_path)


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
                terminal.warn(f"The data files have changed since {run} started. It goes on with the data as it was.")
            yield Prepared(dataset, stamp)
            return
    with store.staged() as data:
        if history and data.dataset.fingerprint != history.record.fingerprint:
            cause = describe(run, renamed) or f"The files in data.train, valid or test have changed since {run} began."
            raise InputError(f"{cause} The data is not the same. {NEW_RUN}")
        yield data


def _current_stamp(config: Config, known: str | None, fingerprint: str) -> tuple[str | None, bool]:
    """The stamp to record, and whether the sources have changed. Remote ones may be out of reach by now."""
    if not all(Location.of(name).is_local for listed in config.data.sources().values() for name in listed):
        return known, False
    store = DataStore(config, lambda _: None)
    try:
        if store.stamp() == known:
            return known, False
    except InputError:
        return known, False
    # Files that were only copied or touched have a new stamp and the old content.
    with contextlib.suppress(InputError), store.staged() as current:
        if current.dataset.fingerprint == fingerprint:
            return current.stamp, False
    return known, True


def _try_building(config: Config, data: Prepared) -> tuple[int, int]:
    """Builds the task once here, where a mistake is cheap. Returns the batches in an epoch and in a step."""
    with collector_paused():
        import torch

        from raytrain.engine.building import best_metric, build_batches, build_task

    with torch.random.fork_rng([]):
        task = build_task(config, data.dataset.schema, torch.device("cpu"))
    best_metric(config, task)
    return build_batches(config, task, data.dataset).per_epoch, max(phase.repeats for phase in task.phases())


def _is_finished(config: Config, run: RunFolder, batches_per_step: int) -> bool:
    newest = run.attempts.newest()
    name = next((name for name, _ in run.checkpoints.committed()), None)
    if not newest or newest[0].state() != "finished" or not name or name != run.checkpoints.folders()[0]:
        return False
    try:
        progress = Progress.model_validate_json(run.checkpoints.load(name, STATE_FILE.__eq__).files[STATE_FILE])
        return progress.last_step(config.train, batches_per_step) == progress.step and bool(run.checkpoints.load(name))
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
