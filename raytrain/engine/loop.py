"""The training loop: update, evaluate, decide, save."""

from collections.abc import Callable
from functools import partial

import torch

from raytrain.engine.assembly import Training
from raytrain.engine.checkpoint.saver import Saver
from raytrain.engine.evaluation import StopRequested
from raytrain.engine.monitoring.profiling import Profile
from raytrain.engine.monitoring.reporting import Reporter
from raytrain.engine.monitoring.system import SystemMonitor
from raytrain.engine.step.nonfinite import Skips
from raytrain.engine.validation import Validator
from raytrain.rng import reseed
from raytrain.runs.attempts import Ending
from raytrain.runs.recorder import Recorder


class Loop:
    def __init__(
        self,
        training: Training,
        attempt: int,
        recorder: Recorder | None,
        census: SystemMonitor,
        stop_requested: Callable[[], bool],
    ) -> None:
        self.task, self.state, self.feed, self.recorder = training.task, training.state, training.feed, recorder
        self.config, self.progress, self.group = self.state.config, self.state.progress, self.state.group
        self.report = Reporter(training, recorder, self.last_step)
        self.judge = Validator(training, self.report, attempt, recorder, self._should_stop)
        routine = 3 if training.runtime.precision == "fp16" else 0
        self._skips = Skips(self.progress, self.config.train.max_skipped, routine, partial(self.report.say, "warning"))
        self._saver = Saver(self.state, recorder, self._skips)
        self._census, self._stop_requested = census, stop_requested

    @property
    def last_step(self) -> int:
        return self.progress.last_step(self.config, self.feed.per_step)

    def fit(self) -> Ending:
        with Profile(self.config.train.profile, self.group, self.report) as profile:
            try:
                self.evaluate_and_save()  # A checkpoint may still owe its evaluation.
                while self.progress.step < self.last_step:
                    self.step()
                    self.evaluate_and_save()
                    profile.after_step()
                profile.finish()
                self.judge.test()
            except StopRequested:
                self._saver.save()
                return "stopped"
        return "finished"

    def step(self) -> None:
        progress, tracker = self.progress, self.group.tracker
        tracker.step = progress.step
        tracker.begin("data")
        batches, factors = self.feed.take(progress.position), {}
        for updater in self.state.updaters:
            name = updater.phase.name
            factors[name] = updater.optimizer.schedule.factor(progress.step, progress.epoch)
            updater.freeze_for(progress.step, progress.epochs_done)
            for repeat in range(updater.phase.repeats):
                self._skips.note(name, updater.run(batches[repeat], progress.step, repeat, factors[name]))
        tracker.begin("other")
        self._advance(len(batches))
        self._log(factors)

    def evaluate_and_save(self) -> None:
        """Does what is due after a step. The clock is rank 0's, and all ranks hear of a stop together."""
        saver, evaluation = self._saver, self.progress.evaluation
        stop, overdue, blocked, census = self.group.any(
            self._should_stop(), saver.is_overdue(), saver.is_blocked(), saver.unsaved and self._census.is_due()
        )
        if stop:
            raise StopRequested
        if census:
            self.report.census(*self._census.take())
        improved = False
        if evaluation == "owed" or (evaluation == "none" and self.progress.step == self.last_step):
            improved = self._validate(scheduled=evaluation == "owed")
        if improved or self.progress.step == self.last_step or saver.is_due(overdue, blocked):
            saver.save()

    def _advance(self, batches: int) -> None:
        progress, epoch_before = self.progress, self.progress.epoch
        progress.step += 1
        progress.epoch, progress.batch = self.feed.batches.after(progress.position, batches)
        reseed(self.group.device, self.config.run.seed, progress.step, "after")
        with torch.no_grad():
            self.task.after_step(progress.step)
        every = self.config.eval.every_steps
        due = progress.at_multiple(every) if every else progress.epoch > epoch_before
        progress.evaluation, progress.closing_best = "owed" if due else "none", None
        self._saver.after_step(epoch_before)

    def _log(self, factors: dict[str, float]) -> None:
        progress, settings = self.progress, self.config.log
        if (on_schedule := progress.at_multiple(settings.every_steps)) or progress.step == self.last_step:
            self._skips.count()
            self.report.training(factors, close_window=on_schedule)
        if self.config.tracking.tensorboard and (progress.step == 1 or progress.at_multiple(settings.histogram_steps)):
            self.report.histograms()

    def _validate(self, scheduled: bool) -> bool:
        self._skips.count()
        self.group.tracker.begin("evaluation")
        with self.report.off_the_clock():
            improved = self.judge.validate(scheduled)
        self._saver.unsaved = True
        return improved

    def _should_stop(self) -> bool:
        if self.recorder:
            self.recorder.progress(self.progress.step, self.progress.epoch, self.progress.metrics)
        return self._stop_requested()
