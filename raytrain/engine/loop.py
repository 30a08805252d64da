"""The training loop: update, evaluate, decide, save."""

import math
import time
from collections.abc import Callable

from raytrain.data.batches import Lanes
from raytrain.engine.building import best_metric
from raytrain.engine.census import Census
from raytrain.engine.evaluation import Evaluator, StopRequested
from raytrain.engine.feed import Feed
from raytrain.engine.progress import Best
from raytrain.engine.reporting import Reporter
from raytrain.engine.runtime import Runtime
from raytrain.engine.state import MODEL_FILE, TrainingState, load_weights
from raytrain.errors import TrainingError
from raytrain.runs.attempts import Ending
from raytrain.runs.checkpoints import CheckpointName
from raytrain.runs.recorder import Recorder
from raytrain.storage.records import DamagedError
from raytrain.storage.retries import PATIENCE
from raytrain.tasks.task import Review, Task


class Loop:
    def __init__(
        self,
        task: Task,
        state: TrainingState,
        feed: Feed,
        lanes: dict[str, Lanes],
        runtime: Runtime,
        attempt: int,
        recorder: Recorder | None,
        census: Census,
        stop_requested: Callable[[], bool],
    ) -> None:
        self.state, self.feed, self.lanes, self.attempt, self.recorder = state, feed, lanes, attempt, recorder
        self.config, self.progress, self.group = state.config, state.progress, state.group
        self.last_step = self.progress.last_step(self.config.train, feed.per_step)
        self.report = Reporter(task, state, recorder, self.last_step)
        self.evaluator = Evaluator(task, runtime, self.group, self.config.run.seed, self._should_stop)
        self._metric = best_metric(self.config, task)
        self._census, self._stop_requested = census, stop_requested
        self._unsaved = self._save_due = False
        self._saved_at = time.monotonic()

    def fit(self) -> Ending:
        try:
            self.settle()  # A checkpoint may still owe its evaluation.
            while self.progress.step < self.last_step:
                self.step()
                self.settle()
            self.test()
        except StopRequested:
            self.save()
            return "stopped"
        return "finished"

    def step(self) -> None:
        progress, config = self.progress, self.config
        self.group.pulse.step = progress.step
        batches = self.feed.take(progress.position)
        rates = {each.phase.name: each.optimizer.rate(progress.step, progress.epoch) for each in self.state.updaters}
        for updater in self.state.updaters:
            name = updater.phase.name
            for repeat in range(updater.phase.repeats):
                self._count_update(name, updater.run(batches[repeat], progress.step, repeat, rates[name]))

        epoch_before = progress.epoch
        progress.step += 1
        progress.epoch, progress.batch = self.feed.batches.after(progress.position, len(batches))
        due = self._at_multiple(config.eval.every_steps) if config.eval.every_steps else progress.epoch > epoch_before
        progress.evaluation, progress.closing_best = "owed" if due else "none", None
        self._unsaved, self._save_due = True, self._save_due or self._scheduled_save(epoch_before)
        if (on_schedule := self._at_multiple(config.log.every_steps)) or progress.step == self.last_step:
            self.report.training(rates, close_window=on_schedule)

    def settle(self) -> None:
        """Does what is due after a step. The clock is rank 0's, and all ranks hear of a stop together."""
        stop, overdue, blocked, census = self.group.any(
            self._should_stop(), self._save_overdue(), self._save_blocked(), self._unsaved and self._census.is_due()
        )
        if stop:
            raise StopRequested
        if census:
            self.report.census(*self._census.take())
        at_end = self.progress.step == self.last_step
        improved = False
        if self.progress.evaluation == "owed" or (at_end and self.progress.evaluation == "none"):
            with self.report.off_the_clock():
                improved = self.validate(scheduled=self.progress.evaluation == "owed")
        kept = self._save_due and self._at_multiple(self.config.checkpoint.keep_every_steps)
        if improved or at_end or kept or ((overdue or self._save_due) and not blocked):
            self.save()

    def validate(self, scheduled: bool) -> bool:
        """Returns whether these weights are the best so far. Off the schedule, training is not told."""
        progress = self.progress
        metrics = self._evaluate("valid")
        progress.evaluation, self._unsaved = "done", True
        if not metrics or not self._metric:
            return False
        name, mode = self._metric
        folder = str(CheckpointName(self.attempt, progress.step))
        candidate = Best(folder=folder, step=progress.step, metric=name, mode=mode, value=metrics.get(name, math.nan))
        improved = candidate.beats(progress.best)
        if scheduled:
            progress.best = candidate if improved else progress.best
            for updater in self.state.updaters:
                updater.optimizer.schedule.observe(improved)
        elif improved:
            progress.closing_best = candidate
        return improved

    def save(self) -> None:
        if self._unsaved:
            serialize = self.state.snapshot()
            if self.recorder:
                with self.group.pulse.doing("storing"):
                    self.recorder.save(serialize)
            self._unsaved, self._save_due, self._saved_at = False, False, time.monotonic()

    def test(self) -> None:
        """Scores the best checkpoint. The model is left with its weights, so this comes last."""
        if "test" not in self.lanes:
            return
        best = self.progress.closing_best or self.progress.best
        weights = b""
        if self.recorder:
            with self.group.pulse.doing("storing"):
                self.recorder.wait()
                if best and best.step != self.progress.step:
                    weights = self._stored_weights(self.recorder, best)
        if weights := self.group.share(weights):
            load_weights(self.state.model, weights)
        self._evaluate("test")

    def _stored_weights(self, recorder: Recorder, best: Best) -> bytes:
        name = CheckpointName.parse(best.folder)
        assert name is not None
        try:
            weights = recorder.run.checkpoints.load(name, MODEL_FILE.__eq__).files[MODEL_FILE]
        except DamagedError as error:
            self.report.say("warning", f"{error} Testing the latest weights instead of the best.")
            return b""
        self.report.say("note", f"Testing the best checkpoint, from step {best.step}.")
        return weights

    def _evaluate(self, split: str) -> dict[str, float]:
        scores = self.evaluator.score(self.lanes[split]) if split in self.lanes else None
        if scores:
            self.report.scores(split, scores.metrics)
        if self.recorder:
            samples = self.evaluator.samples(scores.review if scores else Review({}, None))
            self.report.samples({f"{split}-{name}": sample for name, sample in samples.items()})
        return scores.metrics if scores else {}

    def _count_update(self, phase: str, applied: bool) -> None:
        progress = self.progress
        progress.updates[phase] = progress.updates.get(phase, 0) + applied
        progress.skipped += not applied
        in_a_row = progress.skipped_in_a_row[phase] = 0 if applied else progress.skipped_in_a_row.get(phase, 0) + 1
        if in_a_row == 1:
            self.report.say("warning", f"The gradient at step {progress.step + 1} is not finite; skipped the update.")
        if in_a_row > self.config.train.max_skipped:
            raise TrainingError(
                f"Training diverged: {in_a_row} gradients in a row were not finite, up to step {progress.step + 1}. "
                "Lower optimizer.lr or set optimizer.clip, and resume with --allow-change or start again with --fresh."
            )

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
