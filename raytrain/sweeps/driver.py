"""The driver of `raytrain sweep`. It takes all trials to one rung before it decides, so no result depends on timing."""

import contextlib
import functools
import json
import math
import os
import time
import uuid

from raytrain.config.importing import code_of
from raytrain.config.settings import Config, show
from raytrain.config.space import Sweep
from raytrain.data.prepared.store import DataStore
from raytrain.errors import InputError, Interrupted, RaytrainError, StorageError
from raytrain.launch.interrupts import Interrupts
from raytrain.launch.on_ray.preparing import parallel_map
from raytrain.launch.outputs import with_persistent_output
from raytrain.runs.code import store_code
from raytrain.runs.folder import RunFolder
from raytrain.runs.summary import best_score
from raytrain.runs.sweeps import PLOT_FILE, Result, SweepFolder, SweepRecord, Trial
from raytrain.storage.location import Location
from raytrain.storage.retries import RETRY_POLICY
from raytrain.sweeps.plot import plot
from raytrain.sweeps.processes import train_side_by_side
from raytrain.sweeps.resuming import NEW_SWEEP, open_record, take_over
from raytrain.sweeps.room import Room, slice_size
from raytrain.sweeps.sampling import waves
from raytrain.sweeps.trial import Order, Report
from raytrain.tracking.address import TrackingAddress
from raytrain.tracking.formatting import counted, value_text
from raytrain.tracking.mlflow_sweep import sync_sweep
from raytrain.tracking.tensorboard import require_tensorboard
from raytrain.tracking.terminal import Terminal
from raytrain.user_code.code import Code
from raytrain.user_code.importer import importable

_LIVE_SECONDS = 2
_SECONDS_BETWEEN_LINES = 30


class _RungNotReached(Exception):
    """A trial was stopped by hand or by `train.max_seconds`, so the sweep cannot decide yet."""


def drive_sweep(sweep: Sweep, fresh: bool, allow_change: bool, terminal: Terminal) -> SweepRecord:
    """Runs or resumes a sweep to its end, and returns its record."""
    if "TORCHELASTIC_RUN_ID" in os.environ or sweep.config.cluster.launcher == "torchrun":
        raise InputError("A sweep starts its own workers, so it does not run under torchrun. Use cluster.launcher=ray.")
    require_tensorboard(sweep.config)
    driver = _SweepDriver(sweep, fresh, allow_change, terminal)
    interrupts = Interrupts()
    with (
        interrupts.handling(),
        terminal.live(),
        interrupts.stoppable(RunFolder(driver.folder.location), uuid.uuid4().hex),
    ):
        driver.run()
    if interrupts.signal:
        raise Interrupted(interrupts.signal)
    return driver.record


class _SweepDriver:
    """One launch of a sweep. It goes through all rungs from the first, and trains what the record lacks."""

    def __init__(self, sweep: Sweep, fresh: bool, allow_change: bool, terminal: Terminal) -> None:
        self._sweep = sweep
        self._allow_change = allow_change
        self._terminal = terminal
        self._config = with_persistent_output(sweep.config, terminal.note)
        self._address = TrackingAddress.of(self._config)
        self._code = Code(
            sources={path: text for each in sweep.examples for path, text in code_of(each).sources.items()}
        )
        self.folder = SweepFolder(Location.of(self._config.run.dir))
        open_record(sweep, self.folder, self._code, fresh, allow_change)  # A wrong command must stop no other.
        take_over(self.folder, terminal.note)
        self.record = open_record(sweep, self.folder, self._code, fresh, allow_change)
        self._fingerprints: dict[str, str] = {}
        """By the settings that the data was prepared from."""
        self._has_begun = False
        self._shown_at = time.monotonic()

    def run(self) -> None:
        try:
            self._halve()
            self.record.state = "finished" if self.record.best else "failed"
        except _RungNotReached:
            self._terminal.note("A trial was stopped before its rung. The same command goes on with the sweep.")
        finally:
            if self.record.state == "running":
                self.record.state = "stopped"
            if self._has_begun:
                self._end()

    def _halve(self) -> None:
        rungs = self._sweep.rungs
        trials = self.record.trials
        for wave in waves(self._sweep, trials):
            self._reach(wave, 0)
        alive = trials
        for rung in range(1, len(rungs)):
            ranked = sorted(
                (each for each in alive if len(each.results) >= rung), key=lambda each: each.rank_at(rung - 1)
            )
            alive = ranked[: math.ceil(len(ranked) * self._sweep.settings.keep - 1e-9)]
            rest = ranked[len(alive) :]
            self._reach(alive, rung)
            while rest and not any(len(trial.results) > rung for trial in alive):  # They have all failed.
                alive = [rest.pop(0)]
                self._reach(alive, rung)
            for trial in rest:
                trial.state = "stopped early"

    def _reach(self, trials: list[Trial], rung: int) -> None:
        """Trains those of the trials that have yet to reach this rung."""
        configs = {trial.number: config for trial in trials if (config := self._prepared(trial))}
        self._begin()
        todo = [trial for trial in trials if trial.state != "failed" and len(trial.results) <= rung]
        if not todo:
            return
        room = Room.find(self._config)
        self.record.devices = self.record.devices or max(1, room.capacity)
        self._store()
        slots = room.slots(self._sweep.settings.parallel, len(todo))
        share = self._sweep.rungs[rung]
        goal = "the end" if share == 1 else f"{share:.0%} of their steps"
        self._terminal.note(f"Training {counted(len(todo), 'trial')} to {goal}, {slots} at a time.", "bold")
        orders = [(trial, self._order(configs[trial.number], room, slots, share)) for trial in todo]
        with contextlib.closing(train_side_by_side(orders, room, slots, self._show_progress)) as ended:
            for trial, report in ended:
                self._take(trial, report, share)
        if any(trial.state != "failed" and len(trial.results) <= rung for trial in todo):
            raise _RungNotReached

    def _prepared(self, trial: Trial) -> Config | None:
        """Returns a trial's config once its data is prepared, or else None, and records why it has failed."""
        if trial.state == "failed":
            return None
        try:
            config = self._sweep.config_for(trial.settings)
        except InputError as error:
            self._fail(trial, str(error))
            return None
        run = config.run.model_copy(update={"dir": self.folder.run_of(trial).location.url})
        config = with_persistent_output(config.model_copy(update={"run": run}), lambda _: None)
        key = json.dumps(config.data.values(), sort_keys=True)
        if key not in self._fingerprints:
            self._fingerprints[key] = self._prepare(config)
        if self.record.fingerprints.setdefault(trial.name, self._fingerprints[key]) != self._fingerprints[key]:
            raise InputError(f"The data files have changed since {self.folder} began. {NEW_SWEEP}")
        return config

    def _prepare(self, config: Config) -> str:
        note = self._terminal.note
        store = DataStore(config, note, functools.partial(parallel_map, config, note))
        with importable(self._code, config.folders), store.staged() as data:
            if "valid" not in data.dataset.splits:
                raise InputError("A sweep compares its trials on validation data, and there is none. Set data.valid.")
            return store.publish(data).dataset.fingerprint

    def _begin(self) -> None:
        """Writes the sweep's folder and its parent in MLflow, once the first trials have passed their checks."""
        if self._has_begun:
            return
        old = self.folder.record() if self.folder.parts() else None
        if old and old.id != self.record.id:
            self._terminal.note(f"Moved the earlier sweep to {self.folder.set_aside()}.")
        self._store()
        store_code(self.folder.location, self._code)
        self._has_begun = True
        self._track()

    def _order(self, config: Config, room: Room, slots: int, share: float) -> Order:
        values = config.values()
        values["train"]["micro_batch_size"] = slice_size(config, self.record.devices or 1)
        # `auto` slices depend on the workers of a first launch, which must not depend on which trials are left.
        has_slices = config.train.micro_batch_size != "auto" or share > self._sweep.rungs[0]
        values["cluster"] |= room.cluster_settings(slots, may_grow=has_slices)
        values["tracking"]["name"] = None  # The parent has it.
        sources = self._code.sources
        return Order(
            config=values, folders=config.folders, sources=sources, share=share, allow_change=self._allow_change
        )

    def _take(self, trial: Trial, report: Report, share: float) -> None:
        """Records how a trial's process has ended."""
        if report.outcome == "stopped":
            return
        run = self.folder.run_of(trial)
        with RETRY_POLICY.retrying_for(self._config.cluster.outage_seconds):
            score = best_score(run) if report.outcome == "reached" else None
            manifest = run.checkpoints.newest() if score else None
        if score and manifest:
            trial.results = [*trial.results, Result(step=manifest.step, score=score)]
            trial.state = "finished" if share == 1 else "paused"
            figure = f"{score.metric} {value_text(score.metric, score.value)}"
            self._terminal.note(f"{_label(trial)}  step {manifest.step:,}  {figure}")
        else:
            self._fail(trial, report.error or "None of its validations gave a finite score.")
        self._store()

    def _fail(self, trial: Trial, error: str) -> None:
        trial.state = "failed"
        trial.error = error
        self._terminal.warn(f"{_label(trial)}  has failed, and the others go on. {error}")

    def _show_progress(self, running: list[Trial]) -> None:
        if time.monotonic() - self._shown_at < (_LIVE_SECONDS if self._terminal.is_live else _SECONDS_BETWEEN_LINES):
            return
        self._shown_at = time.monotonic()
        parts = []
        for trial in running:
            with contextlib.suppress(StorageError):  # The trial reports a fault that lasts.
                attempts = self.folder.run_of(trial).attempts.all()
                heartbeat = attempts[-1].heartbeat() if attempts else None
                parts.append(f"{trial.name} at step {heartbeat.step:,}" if heartbeat else f"{trial.name} starting")
        self._terminal.waiting(", ".join(parts))

    def _store(self) -> None:
        with RETRY_POLICY.retrying_for(self._config.cluster.outage_seconds):
            self.folder.store(self.record)

    def _end(self) -> None:
        self.folder.store(self.record)
        if any(trial.results for trial in self.record.trials):
            (self.folder.location / PLOT_FILE).write(plot(self._sweep, self.record))
        if view := self._track():
            self._terminal.note(f"Compare the trials in MLflow: {view}")

    def _track(self) -> str | None:
        if self._address is None:
            return None
        try:
            return sync_sweep(self._address, self.folder, self._config.tracking)
        except RaytrainError as error:
            self._terminal.warn(f"{error} `raytrain sync {self.folder}` sends what stays missing.")
            return None


def _label(trial: Trial) -> str:
    return "  ".join([trial.name, *(f"{key}={show(value)}" for key, value in trial.settings.items())])
