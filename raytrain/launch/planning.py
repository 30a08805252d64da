"""Runs every check that comes before step 1. Nothing is written until all have passed and `Plan.begin` is called."""

import contextlib
import functools
import gc
import os
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from raytrain.config.importing import code_of
from raytrain.config.settings import Config
from raytrain.data.files.sources import scratch_folder
from raytrain.data.prepared.store import READER_VERSION, DataStore, Prepared
from raytrain.engine.job import Job
from raytrain.launch.named_files import named_files, require_same_files
from raytrain.launch.on_ray.preparing import parallel_map
from raytrain.launch.outputs import as_workers_see, job_folder, job_id
from raytrain.launch.preflight import Preflight, require_learning, run_preflight
from raytrain.launch.resume import ExistingRun, SavedState, config_file, resumed_data
from raytrain.launch.slices import Slices, Slicing
from raytrain.runs.attempts import DataOrigin, Process
from raytrain.runs.code import require_storable, store_code
from raytrain.runs.folder import NamedFiles, RunFolder, RunRecord
from raytrain.runs.frozen import FrozenRecord
from raytrain.runs.initial import write_initial
from raytrain.storage.location import Location
from raytrain.tracking.terminal import Terminal
from raytrain.user_code.code import Code
from raytrain.user_code.importer import importable


@dataclass(frozen=True)
class Plan:
    """A run that has passed its checks, with all that is needed to start or resume it."""

    config: Config
    run: RunFolder
    existing: ExistingRun | None
    """None for a run that starts anew."""
    store: DataStore
    data: Prepared
    named_files: NamedFiles | None
    """None if those that the run has recorded still stand."""
    code: Code
    preflight: Preflight
    schedule_steps: int
    slicing: Slicing
    finished: bool

    def begin(self, launch: str, slices: Slices, terminal: Terminal) -> Job:
        """Writes the prepared data and the run folder, and returns the job for the workers."""
        data = self.store.publish(self.data)
        record = self._update_run(self.existing.record) if self.existing else self._create_run(terminal)
        store_code(self.run.location, self.code)
        if frozen := FrozenRecord.among(self.preflight.initial):
            frozen.location(self.run.location).copy_from(frozen.location(self.preflight.initial_home))
        stored = self.config.stored_values()
        # Ray may log the job. Workers read no source and reach no tracker, so they need neither's credentials.
        redacted = ["init", "tracking"]
        if not self.config.data.references():
            redacted.append("data")
        return Job(
            launch=launch,
            driver=Process.current(),
            job_id=job_id(),
            first_attempt=max((attempt.number for attempt in self.run.attempts.all()), default=0) + 1,
            config=self.config.values() | {section: stored[section] for section in redacted},
            run=self.run.location.url,
            run_id=record.id,
            data=DataOrigin(location=data.dataset.location.url, stamp=data.stamp),
            sources=[as_workers_see(url, os.getcwd()) for url in data.dataset.sources],
            slice_size=slices.size,
            schedule_steps=record.schedule_steps,
            folder=as_workers_see(os.getcwd(), job_folder() or "."),
            search_path=[as_workers_see(folder, os.getcwd()) for folder in self.config.folders],
            code=self.code,
            initial=write_initial(self.run.location, self.preflight.initial),
        )

    def _update_run(self, old: RunRecord) -> RunRecord:
        record = old.model_copy()
        record.schedule_steps = self.schedule_steps
        if self.named_files is not None:
            record.named_files = self.named_files
        if record != old:
            (self.run.location / "run.json").write(record.to_bytes())
        return record

    def _create_run(self, terminal: Terminal) -> RunRecord:
        if "run.json" in self.run.parts() or "attempts" in self.run.parts():
            terminal.note(f"Moved the earlier run to {self.run.set_aside()}.")
        record = RunRecord(
            id=uuid.uuid4().hex,
            created=time.time(),
            config=self.config.stored_values(),
            fingerprint=self.data.dataset.fingerprint,
            schedule_steps=self.schedule_steps,
            folder=os.getcwd(),
            config_file=config_file(self.config),
            reader_version=READER_VERSION,
            named_files=self.named_files or {},
        )
        self.run.create(record)
        return record


@contextlib.contextmanager
def planned(
    config: Config,
    terminal: Terminal,
    fresh: bool = False,
    allow_change: bool = False,
    dry_run: bool = False,
    warm_up: Callable[[Slicing], None] = lambda _: None,
) -> Iterator[Plan]:
    """Runs the checks, and yields the plan. The user's code can be imported during the block.

    A `dry_run` is planned as a new run, whatever the folder holds. `warm_up` is called after the quick checks and
    before the slow ones, if the run is likely to train.
    """
    began = time.time()
    run = RunFolder(Location.of(config.run.dir))
    code = code_of(config)
    existing = ExistingRun.find(config, run, fresh)
    require_storable(None if fresh else run.location, code)
    # A folder that never reached a checkpoint has nothing to protect.
    resumed = existing if existing and (existing.is_live or run.checkpoints.ever_saved()) else None
    if resumed and dry_run:
        if changes := resumed.describe(resumed.training_changes):
            terminal.warn(f"{changes} So `raytrain train` would not simply resume it. Use a new run.dir.")
        existing = None
        resumed = None
    saved = SavedState.of(resumed) if resumed else None
    edited = saved.edited_modules(run, code) if saved else []
    if resumed:
        _require_resumable(config, resumed, edited, allow_change)
    if not existing or (resumed and not resumed.has_ended):
        warm_up(_slicing(config, existing))

    store = DataStore(config, terminal.note, functools.partial(parallel_map, config, terminal.note))
    staged = resumed_data(config, resumed, store, terminal) if resumed else store.staged()
    with importable(code, config.folders), staged as data, scratch_folder() as scratch:
        checkpoints = run.checkpoints if saved else None
        defers = config.train.shard_model or dry_run
        preflight = run_preflight(config, data.dataset, checkpoints, Location.of(scratch), terminal, defers)
        if config.model.package:
            gc.collect()  # The preflight's model refers to itself, and is large.
        if existing and not resumed and not _is_same_start(config, existing, data, preflight):
            existing = None
        finished = existing is not None and existing.is_finished(config, preflight.batches_per_step)
        if resumed and finished:
            resumed.require_same_result(config, edited)
        elif saved and saved.code and edited:
            terminal.warn(
                f"{', '.join(edited)} changed since step {saved.progress.step}, and the run goes on with the new code. "
                f"The old is in {run.location / 'code' / saved.code.digest}."
            )
        schedule_steps = preflight.steps
        if existing and existing.record.schedule_steps:  # It is 0 if the run was only evaluated so far.
            schedule_steps = existing.record.schedule_steps
        require_learning(config, preflight, schedule_steps, _added_steps(config, existing, saved, preflight))
        keeps_digests = resumed and resumed.record.named_files and not allow_change
        digests = None if keeps_digests or finished or dry_run else named_files(config, began)
        slicing = _slicing(config, existing)
        yield Plan(config, run, existing, store, data, digests, code, preflight, schedule_steps, slicing, finished)


def _require_resumable(config: Config, run: ExistingRun, edited: list[str], allow_change: bool) -> None:
    run.require_same_config_file(config, edited)
    run.require_compatible_settings(allow_change)
    if not allow_change:
        require_same_files(config, run)
        if run.has_ended:
            run.require_same_code(edited)
    if run.folder.location.is_local and not run.is_live:
        # Rank 0 would also find that none is intact, but later.
        run.folder.checkpoints.load_latest(lambda _: None, streams=True)


def _is_same_start(config: Config, run: ExistingRun, data: Prepared, preflight: Preflight) -> bool:
    """Returns whether this command would start just the run that is there, which has saved nothing."""
    return (
        run.record.fingerprint == data.dataset.fingerprint
        and run.record.schedule_steps == preflight.steps
        and run.record.config_file == config_file(config)
        and not run.training_changes
    )


def _added_steps(config: Config, run: ExistingRun | None, saved: SavedState | None, preflight: Preflight) -> range:
    """Returns the steps that no earlier command has asked for under these settings."""
    if not run or not saved:
        return range(preflight.first_step, preflight.steps)
    progress = saved.progress.model_copy()
    progress.fit_epoch(preflight.batches_per_epoch)
    asked = progress.step if run.training_changes else progress.last_step(run.config, preflight.batches_per_step)
    return range(asked, progress.last_step(config, preflight.batches_per_step))


def _slicing(config: Config, run: ExistingRun | None) -> Slicing:
    recorded = run.last_attempt.slice_size if run and run.last_attempt else None
    return functools.partial(Slices.of, config, recorded=recorded)
