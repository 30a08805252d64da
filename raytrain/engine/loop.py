"""The training loop: step, evaluate, save."""

from collections.abc import Callable
from contextlib import closing, nullcontext
from typing import Literal

import torch

from raytrain.engine.assembly import Training
from raytrain.engine.callbacks import Callbacks
from raytrain.engine.checkpoint.rollback import Watch
from raytrain.engine.checkpoint.saver import Saver
from raytrain.engine.distributed.voting import Ballot
from raytrain.engine.evaluation import StopRequested
from raytrain.engine.monitoring.profiling import Profiler
from raytrain.engine.monitoring.reporting import Reporter
from raytrain.engine.monitoring.system import SystemMonitor
from raytrain.engine.step.nonfinite import SkipCounter
from raytrain.engine.step.update import Updater
from raytrain.engine.validation import Validator
from raytrain.rng import reseed
from raytrain.runs.attempts import Ending
from raytrain.runs.checkpoints import CheckpointName
from raytrain.runs.folder import RunFolder
from raytrain.runs.recorder import Recorder
from raytrain.runs.saving import PartWriter
from raytrain.tasks.task import Task

_FP16_TOLERATED_SKIPS = 3  # fp16 finds its loss scale by overflowing, so this many in a row need no warning.


class Loop:
    """Trains until the run finishes or is asked to stop. Every rank runs it, and only rank 0 has a recorder."""

    def __init__(
        self,
        training: Training,
        attempt: int,
        recorder: Recorder | None,
        monitor: SystemMonitor,
        stop_requested: Callable[[], bool],
        part_writer: PartWriter | None = None,
        run: RunFolder | None = None,
    ) -> None:
        """A sharded run gives each rank but the first a `part_writer`. Without a `run`, no callback is called."""
        state = training.state
        self.state = state
        self.config = state.config
        self.progress = state.progress
        self.group = state.group
        self.task = training.task
        self.feed = training.feed
        self.recorder = recorder
        writer = recorder.writer if recorder else part_writer
        self.reporter = Reporter(self.task, state, self.feed, recorder, self.last_step)
        self._callbacks = Callbacks(self.config, self.progress, self.group, run.location if run else None)
        self.validator = Validator(training, self.reporter, attempt, writer, self._should_stop, self._callbacks)
        self.has_paused = False
        """Whether it has stopped at its pause step, or for a callback."""
        self._pause_step: int | None = None
        self._run = run
        self._attempt = attempt
        tolerated = _FP16_TOLERATED_SKIPS if training.runtime.precision == "fp16" else 0
        self._skips = SkipCounter(self.progress, self.config.train, tolerated, self.reporter.warn)
        self._saver = Saver(state, writer, self._skips)
        self._watch = Watch(state, self._skips, attempt)
        self._monitor = monitor
        self._stop_requested = stop_requested
        self._runtime = training.runtime
        self.freezer = training.freezer
        self._ballot = Ballot(self.group, self._own_votes)
        self._has_warned_of_kernels = False
        self._reasons_given: set[str] = set()

    @property
    def last_step(self) -> int:
        return self.progress.last_step(self.config, self.feed.per_step)

    def fit(self, has_rolled_back: bool = False, pause_step: int | None = None) -> Ending | Literal["diverged"]:
        self._pause_step = pause_step
        if has_rolled_back:
            self._saver.require()
        with closing(Profiler(self.config.train.profile, self.group, self.reporter)) as profiler:
            try:
                self._ballot.any()
                self.evaluate_and_save()  # A checkpoint may still owe its evaluation.
                while self.progress.step < self.last_step:
                    self.step()
                    if self._watch.has_diverged(self._is_finished()):
                        self._saver.wait()
                        self._watch.require_rollback_left()
                        return "diverged"
                    self.evaluate_and_save()
                    profiler.step()
                profiler.finish()
                self._saver.wait()
                if self.progress.finished_by in self.config.train.callbacks:
                    self.reporter.note(f"Ending early, as the callback {self.progress.finished_by} asks.")
                self.validator.test()
            except StopRequested:
                was_unsaved = self._saver.unsaved
                self._saver.save_to_stop()
                self._saver.wait()
                if was_unsaved:
                    self._call_on_save()
                return "stopped"
        return "finished"

    def step(self) -> None:
        """Runs each phase's updates on the next batches. Repeat r of every phase trains on batch r."""
        progress = self.progress
        tracker = self.group.tracker
        tracker.step = progress.step
        tracker.begin("data")
        batches = self.feed.take(progress.position)
        while self.feed.messages:
            kind, text = self.feed.messages.pop(0)
            self.reporter.log(kind=kind, text=text)
        lr_factors = {}
        for updater in self.state.updaters:
            phase = updater.phase
            lr_factors[phase.name] = updater.optimizer.schedule.factor(progress.step, progress.epoch)
            with self.freezer.applied(phase.name, progress.step, progress.epochs_done):
                for repeat, batch in enumerate(batches[: phase.repeats]):
                    flags = updater.update(batch, progress.step, repeat, lr_factors[phase.name], self._ballot.any)
                    self._skips.add(phase.name, flags)
            self._pass_on_messages(updater)
        tracker.begin("other")
        self._advance()
        self._log(lr_factors)
        self._watch.after_step()

    def evaluate_and_save(self) -> None:
        """Does what is due after a step. During it, the ranks have voted on all that depends on a clock or a signal."""
        saver = self._saver
        stop, monitor_is_due, is_nondeterministic, *on_saving = self._ballot.answers
        if is_nondeterministic and not self._has_warned_of_kernels:
            self._warn_of_kernels()
        if stop:
            raise StopRequested
        if monitor_is_due and saver.unsaved:
            self.reporter.log_system(*self._monitor.measure())
        improved = False
        if self.progress.evaluation == "owed":
            improved = self._validate(scheduled=True)
        elif self.progress.evaluation == "none" and (self._is_finished() or self._is_at_pause()):
            improved = self._validate(scheduled=False)
        if self._watch.claim_anchor():
            saver.require()
        is_last = self._is_finished() or self._is_at_pause() or self._callbacks.wants_stop
        if (improved or is_last or saver.is_due(*on_saving)) and saver.unsaved:
            saver.save(is_last)
            self._call_on_save()
        if not self._is_finished() and (self._is_at_pause() or self._callbacks.wants_stop):
            self.has_paused = True
            raise StopRequested

    def _call_on_save(self) -> None:
        if self._run and self._callbacks.have("on_save"):
            self._saver.wait()
            folder = self._run.checkpoints.location(CheckpointName(self._attempt, self.progress.step))
            self._callbacks.call("on_save", self.progress.metrics, checkpoint=folder.url)

    def _is_at_pause(self) -> bool:
        return self._pause_step is not None and self.progress.step >= self._pause_step

    def _own_votes(self) -> tuple[bool, ...]:
        is_nondeterministic = bool(self._runtime.nondeterministic)
        return self._should_stop(), self._monitor.is_due(), is_nondeterministic, *self._saver.votes()

    def _pass_on_messages(self, updater: Updater) -> None:
        while updater.runner.warnings:
            self.reporter.warn(updater.runner.warnings.pop(0))
        if (reason := updater.replayer.reason) and reason not in self._reasons_given:
            self._reasons_given.add(reason)
            self.reporter.note(f"Steps are not replayed as CUDA graphs, since {reason}.")

    def _warn_of_kernels(self) -> None:
        self._has_warned_of_kernels = True
        operations = self.group.reduce_object(self._runtime.nondeterministic, set.union)
        self.reporter.warn(
            f"torch has no deterministic kernel for {' or '.join(sorted(operations))}, so this run's bits may differ "
            "after a restart or a resize. To be sure of equal bits, replace that operation and set train.exact=true."
        )

    def _advance(self) -> None:
        """Counts the step, calls the task's hook, and notes whether a validation or a save has come due."""
        progress = self.progress
        epoch_before = progress.epoch
        progress.step += 1
        self.feed.advance(progress)
        if self.state.streams:  # Its epochs may prove longer or shorter than was thought.
            self.reporter.last_step = self.last_step
        if getattr(self.task.after_step, "__func__", None) is not Task.after_step:
            reseed(self.group.device, self.config.run.seed, progress.step, "after")
            passes = self.state.passes
            with torch.no_grad(), passes.elementwise("after_step") if passes else nullcontext():
                self.task.after_step(progress.step)
        every = self.config.eval.every_steps
        due = progress.at_multiple(every) if every else progress.epoch > epoch_before
        progress.evaluation = "owed" if due else "none"
        progress.closing_best = None
        self._saver.after_step(epoch_before)

    def _log(self, lr_factors: dict[str, float]) -> None:
        progress = self.progress
        settings = self.config.log
        scheduled = progress.at_multiple(settings.every_steps)
        if scheduled or self._is_finished():
            self._skips.flush()
            metrics = self.reporter.log_training(lr_factors, reset=scheduled)
            with self.reporter.clock_paused():
                self._callbacks.call("on_metrics", metrics, steers=scheduled)
        if self.config.tracking.tensorboard and (progress.step == 1 or progress.at_multiple(settings.histogram_steps)):
            self.reporter.log_histograms()

    def _validate(self, scheduled: bool) -> bool:
        self._skips.flush()
        self.group.tracker.begin("evaluation")
        with self.reporter.clock_paused():
            improved = self.validator.validate(scheduled)
        self._saver.unsaved = True
        return improved

    def _is_finished(self) -> bool:
        return self.progress.step == self.last_step

    def _should_stop(self) -> bool:
        """Also keeps the heartbeat current, and raises if a write in the background has failed."""
        self.reporter.publish_progress()
        self._saver.raise_failure()
        return self._stop_requested()
