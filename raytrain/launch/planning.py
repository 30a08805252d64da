"""Every check that comes before step 1. Nothing is written until they have all passed and `Plan.begin` is called."""

import contextlib
import functools
import os
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from raytrain.config.importing import code_of
from raytrain.config.section import Custom
from raytrain.config.settings import Config
from raytrain.data.prepared.store import READER_VERSION, DataStore, Prepared
from raytrain.engine.job import Job
from raytrain.launch.named_files import named_files, require_same_files
from raytrain.launch.on_ray.preparing import parallel_map
from raytrain.launch.outputs import as_workers_see, job_folder
from raytrain.launch.ownership import config_file, require_own_run, require_same_code, require_same_result
from raytrain.launch.preflight import Preflight, run_preflight
from raytrain.launch.resume import (
    History,
    Saved,
    describe,
    is_finished,
    read_history,
    require_resumable,
    run_data,
    training_changes,
)
from raytrain.launch.slices import Slices, Slicing
from raytrain.runs.attempts import DataOrigin
from raytrain.runs.code import keep_code, require_keepable
from raytrain.runs.folder import NamedFiles, RunFolder, RunRecord
from raytrain.runs.initial import write_initial
from raytrain.runs.processes import Process
from raytrain.storage.location import Location
from raytrain.tracking.terminal import Terminal
from raytrain.user_code.code import Code
from raytrain.user_code.importer import importable


@dataclass(frozen=True)
class Plan:
    """A run that has passed its checks."""

    config: Config
    run: RunFolder
    history: History | None
    """None for a run that starts anew."""
    store: DataStore
    data: Prepared
    named_files: NamedFiles | None
    """None if those that the run has recorded still stand."""
    code: Code
    preflight: Preflight
    slicing: Slicing
    finished: bool

    def begin(self, launch: str, slices: Slices, terminal: Terminal) -> Job:
        data = self.store.publish(self.data)
        record = self._update_run(self.history.record) if self.history else self._create_run(terminal)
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
            slice_size=slices.size,
            schedule_steps=record.schedule_steps,
            folder=as_workers_see(os.getcwd(), job_folder() or "."),
            search_path=[as_workers_see(folder, os.getcwd()) for folder in self.config.folders],
            code=self.code,
            initial=write_initial(self.run.location, self.preflight.initial),
        )

    def _update_run(self, old: RunRecord) -> RunRecord:
        record = old.model_copy()
        record.schedule_steps = old.schedule_steps or self.preflight.steps  # 0 if it was only evaluated so far.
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
            schedule_steps=self.preflight.steps,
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
    trial: bool = False,
    meanwhile: Callable[[Slicing], None] = lambda _: None,
) -> Iterator[Plan]:
    """A `trial` is planned as a new run, whatever the folder holds. The user's code imports during the block.

    `meanwhile` is called after the quick checks and before the slow ones, if the run is likely to train.
    """
    began = time.time()
    run = RunFolder(Location.of(config.run.dir))
    code = code_of(config)
    history = read_history(config, run, fresh)
    require_keepable(None if fresh else run.location, code)
    # A folder that never reached a checkpoint has nothing to protect.
    resumed = history if history and (history.live or run.checkpoints.ever_saved()) else None
    if resumed and trial:
        if changes := training_changes(resumed.config, config):
            terminal.warn(
                f"{describe(run, changes)} So `raytrain train` would not simply resume it. Use a new run.dir."
            )
        history = resumed = None
    saved = Saved.of(run, resumed) if resumed else None
    edited = saved.edited_modules(run, code) if saved else []
    if resumed:
        _require_resumable(config, run, resumed, edited, allow_change)
    if not history or (resumed and not resumed.has_ended):
        meanwhile(_slicing(config, history))
    store = DataStore(config, terminal.note, functools.partial(parallel_map, config, terminal.note))
    with importable(code, config.folders), run_data(config, run, resumed, store, terminal) as data:
        preflight = run_preflight(config, data.dataset, run.checkpoints if saved else None, terminal)
        if history and not resumed and not _is_same_start(config, history, data, preflight):
            history = None
        finished = history is not None and is_finished(config, run, preflight.batches_per_step)
        if resumed and finished:
            require_same_result(config, run, resumed.config, edited)
        elif saved and saved.code and edited:
            terminal.warn(
                f"{', '.join(edited)} changed since step {saved.progress.step}, and the run goes on with the new code. "
                f"The old is in {run.location / 'code' / saved.code.digest}."
            )
        _require_learning(config, history, saved, preflight)
        has_other_files = not resumed or allow_change or not resumed.record.named_files
        files = named_files(config, began) if has_other_files and not finished and not trial else None
        yield Plan(config, run, history, store, data, files, code, preflight, _slicing(config, history), finished)


def _require_resumable(config: Config, run: RunFolder, history: History, edited: list[str], allow_change: bool) -> None:
    require_own_run(config, run, history, edited)
    require_resumable(run, history.config, config, allow_change)
    if not allow_change:
        require_same_files(config, run, history)
    if history.has_ended and not allow_change:
        require_same_code(run, edited)
    if run.location.is_local and not history.live:
        run.checkpoints.load_latest(lambda _: None)  # Rank 0 would also find that none is sound, but later.


def _is_same_start(config: Config, history: History, data: Prepared, preflight: Preflight) -> bool:
    record = history.record
    is_same = record.fingerprint == data.dataset.fingerprint and record.schedule_steps == preflight.steps
    return is_same and record.config_file == config_file(config) and not training_changes(history.config, config)


def _require_learning(config: Config, history: History | None, saved: Saved | None, preflight: Preflight) -> None:
    from raytrain.launch.rates import require_learning
    from raytrain.optim.schedules import Span

    per_step = preflight.batches_per_step
    added = range(preflight.first_step, preflight.steps)
    if history and saved:
        progress = saved.progress.model_copy()
        progress.fit_epoch(preflight.batches_per_epoch)
        is_changed = bool(training_changes(history.config, config))
        asked = progress.step if is_changed else progress.last_step(history.config, per_step)
        added = range(asked, progress.last_step(config, per_step))
    length = (history.record.schedule_steps if history else 0) or preflight.steps
    require_learning(config, preflight.phases, Span(length, preflight.batches_per_epoch / per_step), added)


def _slicing(config: Config, history: History | None) -> Slicing:
    recorded = history.last.slice_size if history and history.last else None
    return functools.partial(Slices.of, config, recorded=recorded)
