"""The training loop: update, evaluate, decide, save."""

import time
from collections.abc import Callable
from functools import partial

import torch

from raytrain.engine.assembly import Training
from raytrain.engine.census import Census
from raytrain.engine.evaluation import StopRequested
from raytrain.engine.judging import Judge
from raytrain.engine.profiling import Profile
from raytrain.engine.reporting import Reporter
from raytrain.engine.skips import Skips
from raytrain.runs.attempts import Ending
from raytrain.runs.recorder import Recorder
from raytrain.samples.seeds import reseed
from raytrain.storage.retries import PATIENCE


class Loop:
    def __init__(
        self,
        training: Training,
        attempt: int,
        recorder: Recorder | None,
        census: Census,
        stop_requested: Callable[[], bool],
    ) -> None:
        self.task, self.state, self.feed, self.recorder = training.task, training.state, training.feed, recorder
        self.config, self.progress, self.group = self.state.config, self.state.progress, self.state.group
        self.report = Reporter(training, recorder, self.last_step)
        self.judge = Judge(training, self.report, attempt, recorder, self._should_stop)
        routine = 3 if training.runtime.precision == "fp16" else 0
        self._skips = Skips(self.progress, self.config.train.max_skipped, routine, partial(self.report.say, "warning"))
        self._census, self._stop_requested = census, stop_requested
        self._unsaved = self._save_due = False
        self._saved_at = time.monotonic()

    @property
    def last_step(self) -> int:
        return self.progress.last_step(self.config, self.feed.per_step)

    def fit(self) -> Ending:
        profile = Profile(self.config.train.profile, self.group, self.report)
        try:
            self.settle()  # A checkpoint may still owe its evaluation.
            while self.progress.step < self.last_step:
                self.step()
                self.settle()
                profile.after_step()
            profile.finish()
            self.judge.test()
        except StopRequested:
            self.save()
            return "stopped"
        finally:
            profile.stop()
        return "finished"

    def step(self) -> None:
        progress, config, updaters = self.progress, self.config, self.state.updaters
        self.group.pulse.step = progress.step
        self.group.pulse.begin("data")
        batches = self.feed.take(progress.position)
        factors = {each.phase.name: each.optimizer.schedule.factor(progress.step, progress.epoch) for each in updaters}
        for updater in updaters:
            name = updater.phase.name
            updater.freeze_for(progress.step, progress.epochs_done)
            for repeat in range(updater.phase.repeats):
                self._skips.note(name, updater.run(batches[repeat], progress.step, repeat, factors[name]))

        self.group.pulse.begin("other")
        epoch_before = progress.epoch
        progress.step += 1
        progress.epoch, progress.batch = self.feed.batches.after(progress.position, len(batches))
        reseed(self.group.device, config.run.seed, progress.step, "after")
        with torch.no_grad():
            self.task.after_step(progress.step)
        due = self._at_multiple(config.eval.every_steps) if config.eval.every_steps else progress.epoch > epoch_before
        progress.evaluation, progress.closing_best = "owed" if due else "none", None
        self._unsaved, self._save_due = True, self._save_due or self._scheduled_save(epoch_before)
        if (on_schedule := self._at_multiple(config.log.every_steps)) or progress.step == self.last_step:
            self._skips.count()
            self.report.training(factors, close_window=on_schedule)
        if config.tracking.tensorboard and (progress.step == 1 or self._at_multiple(config.log.histogram_steps)):
            self.report.histograms()

    def settle(self) -> None:
        """Does what is due after a step. The clock is rank 0's, and all ranks hear of a stop together."""
        stop, overdue, blocked, census = self.group.any(
            self._should_stop(), self._save_overdue(), self._save_blocked(), self._unsaved and self._census.is_due()
        )
        if stop:
            raise StopRequested
        if census:
            self.report.census(*self._census.take())
        owed, improved = self.progress.evaluation == "owed", False
        if owed or (self.progress.step == self.last_step and self.progress.evaluation == "none"):
            self._skips.count()
            self.group.pulse.begin("evaluation")
            with self.report.off_the_clock():
                improved, self._unsaved = self.judge.validate(scheduled=owed), True
        at_end = self.progress.step == self.last_step
        kept = self._save_due and self._at_multiple(self.config.checkpoint.keep_every_steps)
        if improved or at_end or kept or ((overdue or self._save_due) and not blocked):
            self.save()

    def save(self) -> None:
        if self._unsaved:
            self._skips.count()
            self.group.pulse.begin("saving")
            if self.recorder:
                with self.group.pulse.doing("storing"):
                    self.recorder.wait()  # The last save must be out of the memory that this one fills.
            serialize = self.state.snapshot()
            if self.recorder:
                self.recorder.save(serialize)
            self._unsaved, self._save_due, self._saved_at = False, False, time.monotonic()

    def _at_multiple(self, steps: int | None) -> bool:
        return steps is not None and self.progress.step % steps == 0

    def _scheduled_save(self, epoch_before: int) -> bool:
        settings = self.config.checkpoint
        epochs = settings.every_epochs
        by_epoch = epochs is not None and self.progress.epoch // epochs > epoch_before // epochs
        return by_epoch or self._at_multiple(settings.every_steps) or self._at_multiple(settings.keep_every_steps)

    def _save_overdue(self) -> bool:
        seconds = self.config.checkpoint.every_seconds
        return self.recorder is not None and seconds is not None and time.monotonic() - self._saved_at > seconds

    def _save_blocked(self) -> bool:
        """While storage is down a routine save is put off, so that training goes on."""
        return self.recorder is not None and self.recorder.is_saving and PATIENCE.is_waiting

    def _should_stop(self) -> bool:
        if self.recorder:
            self.recorder.progress(self.progress.step, self.progress.epoch, self.progress.metrics)
        return self._stop_requested()
