"""Builds the task once in the driver, where a mistake is cheap."""

import json
from dataclasses import dataclass

from raytrain.collector import collector_paused
from raytrain.config.settings import Config
from raytrain.data.prepared.dataset import Dataset
from raytrain.engine.progress import ARCHITECTURE_FILE, STATE_FILE, Progress
from raytrain.runs.checkpoints import Checkpoints
from raytrain.tracking.terminal import Terminal


@dataclass(frozen=True)
class Preflight:
    """What building the task has shown."""

    phases: list[str]
    batches_per_epoch: int
    batches_per_step: int
    first_step: int
    """0, unless it is a fork."""
    steps: int
    """The last step, for a run that starts now."""
    initial: dict[str, bytes]


def run_preflight(config: Config, dataset: Dataset, saved: Checkpoints | None, terminal: Terminal) -> Preflight:
    """`saved` are the run's checkpoints, if it has any. Then nothing that it started from is needed."""
    with collector_paused():
        from raytrain.engine.building import best_metric, build_batches, build_optimizer, build_task
        from raytrain.optim.schedules import Span
        from raytrain.rng import CPU, generators_restored
        from raytrain.warm_start.starting import initial_files

    _require_splits(config, dataset)
    with generators_restored():
        task = build_task(config, dataset.schema, CPU, _architecture(config, saved))
        per_epoch, per_step = (
            build_batches(config, task, dataset).per_epoch,
            max(each.repeats for each in task.phases()),
        )
        initial = {} if saved else initial_files(config, task.model, dataset, terminal.note)
    _require_metric(config, dataset, best_metric(config, task) is not None)
    progress = (
        Progress.model_validate_json(initial[STATE_FILE])
        if STATE_FILE in initial
        else Progress(batches_per_epoch=per_epoch)
    )
    progress.fit_epoch(per_epoch)
    if (steps := progress.last_step(config, per_step)) == progress.step > 0:
        key = "train.steps" if config.train.steps is not None else "train.epochs"
        raise config.mistake(key, f"counts what the forked run has done too, and it is at step {steps}. Raise it.")
    for phase in task.phases():
        if config.optimizer.for_phase(phase.name).references():  # A built-in one would only cost seconds of imports.
            build_optimizer(
                config, phase.name, task.model, dict(phase.module.named_parameters()), Span(steps, per_epoch / per_step)
            )
    return Preflight([phase.name for phase in task.phases()], per_epoch, per_step, progress.step, steps, initial)


def _architecture(config: Config, saved: Checkpoints | None) -> dict[str, object] | None:
    checkpoint = (
        saved.load_latest(lambda _: None, ARCHITECTURE_FILE.__eq__)
        if saved and config.model.kind == "huggingface"
        else None
    )
    return dict(json.loads(checkpoint.files[ARCHITECTURE_FILE])) if checkpoint else None


def _require_splits(config: Config, dataset: Dataset) -> None:
    for key in ("splits", "final_splits"):
        for split in set(getattr(config.eval, key) or ()) - dataset.splits.keys():
            raise config.mistake(f"eval.{key}", f"has {split}, and the data has no such split. Set data.{split}.")


def _require_metric(config: Config, dataset: Dataset, has_metric: bool) -> None:
    average = config.optimizer.average
    needs = {"eval.patience": config.eval.patience, "optimizer.average": average and average.kind == "triggered"}
    for key in (key for key, is_set in needs.items() if is_set):
        if not has_metric or "valid" not in dataset.splits or "valid" not in config.eval.scheduled:
            raise config.mistake(
                key, "follows a validation metric, and this run has none. Set data.valid, or remove it."
            )
