"""A run's validations and its final test, and what follows from their scores."""

import contextlib
import math
from collections.abc import Callable
from functools import partial

from torch import Tensor

from raytrain.config.attacks import attack_text
from raytrain.engine.assembly import Training
from raytrain.engine.building import best_metric
from raytrain.engine.callbacks import Callbacks
from raytrain.engine.checkpoint.weights import swap_weights
from raytrain.engine.checksum import checksum
from raytrain.engine.evaluation import Evaluator
from raytrain.engine.monitoring.reporting import Reporter, prefixed
from raytrain.engine.progress import Best
from raytrain.engine.step.snapshot import Snapshot
from raytrain.errors import InputError
from raytrain.runs.checkpoints import AVERAGE_FILE, MODEL_FILE, TASK_FILE, CheckpointName
from raytrain.runs.saving import PartWriter
from raytrain.storage.records import DamagedFileError
from raytrain.tasks.task import Review, Task


class Validator:
    """Evaluates the run, and passes the scores on to the best checkpoint, the schedules, averaging and early stopping.

    All ranks call its methods together.
    """

    def __init__(
        self,
        training: Training,
        reporter: Reporter,
        attempt: int,
        writer: PartWriter | None,
        should_stop: Callable[[], bool],
        callbacks: Callbacks,
    ) -> None:
        state = training.state
        self._state = state
        self._progress = state.progress
        self._group = state.group
        self._settings = state.config.eval
        self._task = training.task
        self._metric = best_metric(state.config, self._task)
        self._reporter = reporter
        self._attempt = attempt
        self._writer = writer
        self._callbacks = callbacks
        self.splits = training.eval_splits
        seed = state.config.run.seed
        self.evaluator = Evaluator(
            self._task, state.mutable, training.runtime, self._group, seed, should_stop, state.passes
        )

    def validate(self, scheduled: bool) -> bool:
        """Scores the current weights, and returns whether they are the best so far.

        The unscheduled validation that closes a run steers nothing, so a run that is extended equals an unbroken one.
        """
        with swap_weights(self._task.model, self._state.evaluated_averages()):
            reviews = {split: self.evaluate(split, _metric_prefix(split)) for split in self._settings.scheduled}
        for split, review in reviews.items():
            self._call_after_evaluation(review, keep_changes=scheduled and split == "valid")
            if review.metrics:
                metrics = prefixed(_metric_prefix(split), review.metrics)
                self._callbacks.call("on_evaluation", metrics, steers=scheduled, split=split)
        self._progress.evaluation = "done"
        return "valid" in reviews and self._compare_with_best(reviews["valid"], scheduled)

    def test(self) -> None:
        """Scores the best checkpoint on the final splits. The model is left with its weights, so this comes last."""
        splits = [split for split in self._settings.final if split in self.splits]
        if not splits:
            return
        averages = self._state.evaluated_averages()
        if self._load_best():
            averages = {}
        with swap_weights(self._task.model, averages):
            for split in splits:
                prefix = _metric_prefix(split)
                if split in self._settings.scheduled:
                    prefix = f"best_{prefix}"
                review = self.evaluate(split, prefix)
                self._call_after_evaluation(review, keep_changes=False)
                self._callbacks.call("on_evaluation", prefixed(prefix, review.metrics), steers=False, split=split)

    def evaluate(self, split: str, prefix: str) -> Review:
        """Logs a split's scores and the task's samples. Without such a split, there are still samples."""
        progress = self._progress
        review = Review({}, None, {}, split, progress.step)
        if split in self.splits:
            review = self.evaluator.score(self.splits[split], progress.step, progress.epochs_done)
            self._reporter.log_metrics(prefixed(prefix, review.metrics))
            if self._settings.attack:
                self._reporter.note(f"The attack on {split}: {attack_text(self._settings.attack.resolved())}.")
        self.evaluator.on_one_rank(partial(self._log_samples, prefix, review), "samples")
        return review

    def _log_samples(self, prefix: str, review: Review) -> None:
        snapshot = Snapshot(self._state.mutable)
        self._reporter.log_samples(prefix, self._task.samples(review))
        self._reporter.log_graph(review.example)
        snapshot.restore()

    def _call_after_evaluation(self, review: Review, keep_changes: bool) -> None:
        """Runs the task's hook on rank 0. What it changes in the model is sent to all ranks, or else undone."""
        if type(self._task).after_evaluation is Task.after_evaluation:
            return
        snapshot = Snapshot(self._state.mutable, whole=True)
        base = [self._state.mutable.parameters[name] for name in self._state.mutable.base]
        before = list(map(checksum, base)) if self._group.rank == 0 else []
        passes = self._state.passes
        with passes.read_only("after_evaluation") if passes else contextlib.nullcontext():
            self.evaluator.on_one_rank(partial(self._task.after_evaluation, review), "review", review.step)
        if not all(map(Tensor.equal, before, map(checksum, base))):
            raise InputError("after_evaluation has changed the LoRA base on one worker. Do that in after_step.")
        if keep_changes:
            changes = snapshot.changes()
            snapshot.apply(changes.broadcast(self._group, self._group.broadcast_object(bool(changes.other))))
        else:
            snapshot.restore()

    def _compare_with_best(self, review: Review, scheduled: bool) -> bool:
        if not review.metrics or not self._metric:
            return False
        name, mode = self._metric
        if name not in review.metrics and name not in self._task.metrics:
            raise InputError(f"eval.metric is {name}, and the task reports {', '.join(review.metrics)}. Choose one.")
        folder = str(CheckpointName(self._attempt, review.step))
        score = Best(folder=folder, step=review.step, metric=name, mode=mode, value=review.metrics.get(name, math.nan))
        improved = score.beats(self._progress.best)
        if scheduled:
            self._steer_training(score, improved)
        else:
            self._progress.closing_best = score if improved else None
        return improved

    def _steer_training(self, score: Best, improved: bool) -> None:
        progress = self._progress
        if improved:
            progress.best = score
            progress.since_best = 0
        else:
            progress.since_best += 1
        for updater in self._state.updaters:
            updater.optimizer.schedule.observe(improved)
            if updater.average and updater.average.observe(score.value if score.mode == "min" else -score.value):
                self._reporter.note("Validation has stopped improving, so the weights are averaged from here on.")
        if progress.has_stalled(self._settings):
            self._reporter.note(f"Ending early: {score.metric} has not improved in {progress.since_best} validations.")

    def _load_best(self) -> bool:
        """Gives the model the best checkpoint's weights. Returns False if it has them, or if they are damaged."""
        best = self._progress.overall_best
        if not best or best.step == self._progress.step or not (name := CheckpointName.parse(best.folder)):
            return False
        files = self._group.broadcast_files(self._read(name))
        try:
            if files:
                self._state.task_state.load_with_weights(
                    files, self._settings.weights == "averaged", read=self._state.read
                )
                self._reporter.note(f"Testing the best checkpoint, from step {best.step}.")
        except DamagedFileError as error:
            self._warn_of_damage(error)
            return False
        return bool(files)

    def _read(self, name: CheckpointName) -> dict[str, bytes]:
        if self._writer is None or self._group.rank > 0:
            return {}
        wanted = (MODEL_FILE, AVERAGE_FILE, TASK_FILE).__contains__
        try:
            with self._group.tracker.doing("storing"):
                return self._writer.checkpoints.load(name, wanted, streams=self._state.passes is not None).files
        except DamagedFileError as error:
            self._warn_of_damage(error)
            return {}

    def _warn_of_damage(self, error: DamagedFileError) -> None:
        self._reporter.warn(f"{error.location} {error.problem} Testing the latest weights instead of the best.")


def _metric_prefix(split: str) -> str:
    """Returns what a split's metrics begin with. `train/` is taken by those of training itself."""
    return "train_eval" if split == "train" else split
