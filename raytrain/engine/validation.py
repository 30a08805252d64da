"""The evaluations of a run, and what follows from them: the best checkpoint, schedules, averaging and an early end."""

import math
from collections.abc import Callable

from raytrain.config.attacks import attack_text
from raytrain.engine.assembly import Training
from raytrain.engine.building import best_metric
from raytrain.engine.checkpoint.weights import AVERAGE_FILE, MODEL_FILE, load_weights, replaced, stored_weights
from raytrain.engine.evaluation import Evaluator
from raytrain.engine.monitoring.reporting import Reporter
from raytrain.engine.progress import Best
from raytrain.errors import InputError
from raytrain.runs.checkpoints import CheckpointName
from raytrain.runs.recorder import Recorder
from raytrain.storage.records import DamagedError
from raytrain.tasks.task import Review, Task


class Validator:
    def __init__(
        self,
        training: Training,
        report: Reporter,
        attempt: int,
        recorder: Recorder | None,
        should_stop: Callable[[], bool],
    ) -> None:
        self._task, self._state, self.trials = training.task, training.state, training.trials
        self._report, self._attempt, self._recorder = report, attempt, recorder
        config, self._group = self._state.config, self._state.group
        self._settings, self._metric = config.eval, best_metric(config, self._task)
        self.evaluator = Evaluator(self._task, training.runtime, self._group, config.run.seed, should_stop)

    def validate(self, scheduled: bool) -> bool:
        """Returns whether these weights are the best so far. Off the schedule, training is not told."""
        with replaced(self._task.model, self._state.averages() if self._settings.weights == "averaged" else {}):
            reviews = {split: self._evaluate(split, _group_name(split)) for split in self._settings.scheduled}
        for review in reviews.values():
            self._hand_to_task(review, lasting=scheduled and review.split == "valid")
        self._state.progress.evaluation = "done"
        return "valid" in reviews and self._decide(reviews["valid"], scheduled)

    def test(self) -> None:
        """Scores the best checkpoint. The model is left with its weights, so this comes last."""
        if not (splits := [split for split in self._settings.final if split in self.trials]):
            return
        averaged = self._settings.weights == "averaged"
        if files := self._group.broadcast_files(self._best_files() if self._recorder else {}):
            load_weights(self._task.model, stored_weights(files, averaged))
        with replaced(self._task.model, self._state.averages() if averaged and not files else {}):
            for split in splits:
                name = "best_" * (split in self._settings.scheduled) + _group_name(split)
                self._hand_to_task(self._evaluate(split, name), lasting=False)

    def _evaluate(self, split: str, name: str) -> Review:
        progress = self._state.progress
        review = Review({}, None, {}, split, progress.step)
        if split in self.trials:
            review = self.evaluator.score(self.trials[split], progress.step, progress.epochs_done)
            self._report.scores(name, review.metrics)
            if self._settings.attack:
                self._report.say("note", f"The attack on {split}: {attack_text(self._settings.attack.resolved())}.")
        if self._group.rank == 0:
            with self.evaluator.working_alone("samples"):
                self._report.samples({f"{name}-{key}": sample for key, sample in self._task.samples(review).items()})
                self._report.graph(review.example)
        return review

    def _hand_to_task(self, review: Review, lasting: bool) -> None:
        if type(self._task).after_evaluation is Task.after_evaluation:
            return
        model = self._task.model
        if self._group.rank == 0:
            with (
                replaced(model, {} if lasting else model.state_dict()),
                self.evaluator.working_alone("review", review.step),
            ):
                self._task.after_evaluation(review)
        if lasting:
            self._group.broadcast_tensors(0, model.state_dict().values())

    def _decide(self, review: Review, scheduled: bool) -> bool:
        if not review.metrics or not self._metric:
            return False
        progress, (name, mode) = self._state.progress, self._metric
        if name not in review.metrics and name not in self._task.metrics:
            raise InputError(f"eval.metric is {name}, and the task reports {', '.join(review.metrics)}. Choose one.")
        folder, value = str(CheckpointName(self._attempt, progress.step)), review.metrics.get(name, math.nan)
        candidate = Best(folder=folder, step=progress.step, metric=name, mode=mode, value=value)
        improved = candidate.beats(progress.best)
        if not scheduled:
            progress.closing_best = candidate if improved else None
            return improved
        progress.best, progress.since_best = (candidate, 0) if improved else (progress.best, progress.since_best + 1)
        for updater in self._state.updaters:
            updater.optimizer.schedule.observe(improved)
            if updater.average and (news := updater.average.observe(value if mode == "min" else -value)):
                self._report.say("note", news)
        if progress.has_stalled(self._settings):
            self._report.say("note", f"Ending early: {name} has not improved in {progress.since_best} validations.")
        return improved

    def _best_files(self) -> dict[str, bytes]:
        """Nothing if the model has the best weights already."""
        assert self._recorder is not None
        progress = self._state.progress
        best = progress.closing_best or progress.best
        with self._group.tracker.doing("storing"):
            self._recorder.wait()
            if not best or best.step == progress.step or not (name := CheckpointName.parse(best.folder)):
                return {}
            try:
                files = self._recorder.run.checkpoints.load(name, (MODEL_FILE, AVERAGE_FILE).__contains__).files
            except DamagedError as error:
                self._report.say("warning", f"{error} Testing the latest weights instead of the best.")
                return {}
        self._report.say("note", f"Testing the best checkpoint, from step {best.step}.")
        return files


def _group_name(split: str) -> str:
    """`train/` is taken by the figures of training itself."""
    return "train_eval" if split == "train" else split
