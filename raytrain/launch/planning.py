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
from raytrain.data.store import DataStore, Prepared
from raytrain.engine.job import Job
from raytrain.launch.changes import describe, require_resumable, training_changes
from raytrain.launch.history import History, is_finished, read_history, warn_of_changed_code
from raytrain.launch.job_folder import as_workers_see, job_folder
from raytrain.launch.on_ray.preparing import parallel_map
from raytrain.launch.rehearsal import Rehearsal, rehearse
from raytrain.launch.run_data import run_data
from raytrain.launch.slices import Slices, Slicing
from raytrain.modules.code import Code
from raytrain.modules.importer import importable
from raytrain.runs.attempts import DataOrigin
from raytrain.runs.code import keep_code
from raytrain.runs.folder import RunFolder, RunRecord
from raytrain.runs.initial import write_initial
from raytrain.runs.processes import Process
from raytrain.storage.location import Location
from raytrain.tracking.terminal import Terminal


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
    slicing: Slicing
    finished: bool

    def begin(self, launch: str, slices: Slices, terminal: Terminal) -> Job:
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
            slice_size=slices.size,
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
    terminal: Terminal,
    fresh: bool = False,
    allow_change: bool = False,
    trial: bool = False,
    meanwhile: Callable[[Slicing], None] = lambda _: None,
) -> Iterator[Plan]:
    """A `trial` is planned as a new run, whatever the folder holds. The user's code imports during the block.

    `meanwhile` is called after the quick checks and before the slow ones, if the run is likely to train.
    """
    run, code = RunFolder(Location.of(config.run.dir)), code_of(config)
    history = read_history(config, run, fresh)
    # A folder that never reached a checkpoint has nothing to protect.
    saved = history is not None and run.checkpoints.ever_saved()
    committed = history is not None and (history.live or saved)
    if history and committed and trial:
        if changes := training_changes(history.config, config):
            terminal.warn(
                f"{describe(run, changes)} So `raytrain train` would not simply resume it. Use a new run.dir."
            )
        history, saved, committed = None, False, False
    if history and committed:
        require_resumable(run, history.config, config, allow_change)
        if run.location.is_local and not history.live:
            run.checkpoints.load_latest(lambda _: None)  # Rank 0 would also find that none is sound, but later.
        warn_of_changed_code(run, code, terminal)
    if not history or (committed and not _has_ended(run)):
        meanwhile(_slicing(config, history))
    store = DataStore(config, terminal.note, functools.partial(parallel_map, config, terminal.note))
    with (
        importable(code, config.folders),
        run_data(config, run, history if committed else None, store, terminal) as data,
    ):
        rehearsal = rehearse(config, data.dataset, run.checkpoints if saved else None, terminal)
        if history and not committed:
            is_same = (history.record.fingerprint, history.record.schedule_steps) == (
                data.dataset.fingerprint,
                rehearsal.steps,
            )
            history = history if is_same and not training_changes(history.config, config) else None
        finished = history is not None and is_finished(config, run, rehearsal.batches_per_step)
        yield Plan(
            config,
            run,
            history,
            store,
            data,
            code,
            rehearsal,
            _slicing(config, history),
            finished,
        )


def _has_ended(run: RunFolder) -> bool:
    newest = run.attempts.newest()
    return newest is not None and newest[0].state() == "finished"


def _slicing(config: Config, history: History | None) -> Slicing:
    recorded = history.last.slice_size if history and history.last else None
    return functools.partial(Slices.of, config, recorded=recorded)
