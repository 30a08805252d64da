"""Builds all that one worker trains with, and loads its starting point."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from raytrain.config.data import CustomDataSettings
from raytrain.config.settings import Config, scoring_changes
from raytrain.data.batches.base import LaneSizes
from raytrain.data.prepared.dataset import Dataset
from raytrain.engine.building import best_metric, build_batches, build_task
from raytrain.engine.checkpoint.state import TrainingState
from raytrain.engine.checkpoint.weights import MODEL_FILE, stored_weights
from raytrain.engine.distributed.group import Group
from raytrain.engine.evaluation import EvalSplit
from raytrain.engine.progress import ARCHITECTURE_FILE, CONFIG_FILE, STATE_FILE, Progress
from raytrain.engine.runtime import Runtime
from raytrain.engine.step.activation_checkpointing import recompute_blocks
from raytrain.engine.step.feed import Prefetcher
from raytrain.engine.step.update import Updater
from raytrain.optim.schedules import Span
from raytrain.tasks.task import Task
from raytrain.user_code.code import Code
from raytrain.user_dataset.loading import loaders_for


@dataclass(frozen=True)
class TrainingSpec:
    """Says what to train, with the sizes that the driver has fixed."""

    config: Config
    dataset: Dataset
    code: Code
    slice_size: int
    schedule_steps: int


@dataclass(frozen=True)
class Training:
    """Holds what `assemble` has built for the loop."""

    task: Task
    state: TrainingState
    prefetcher: Prefetcher
    eval_splits: dict[str, EvalSplit]
    runtime: Runtime


def assemble(
    spec: TrainingSpec, files: dict[str, bytes], runtime: Runtime, group: Group, warn: Callable[[str], None]
) -> Training:
    """Builds the task, its data and its state, on all ranks together.

    `files` are those of the checkpoint to resume, or only the weights that `init` has chosen, or none.
    """
    config = spec.config
    dataset = spec.dataset
    task = build_task(config, dataset.schema, group.device, json.loads(files.get(ARCHITECTURE_FILE, "null")))
    if config.train.activation_checkpointing and not recompute_blocks(task.model):
        warn("train.activation_checkpointing found no blocks. Keep the model's in an nn.ModuleList or nn.Sequential.")

    batches = build_batches(config, task, dataset)
    evaluated = [split for split in dataset.splits if split in (*config.eval.scheduled, *config.eval.final)]
    loaders = loaders_for(config, dataset, dict.fromkeys(["train", *evaluated]))
    sizes = LaneSizes(config.train.batch_size, spec.slice_size, config.eval.max_batches)
    eval_splits = {
        split: EvalSplit(split, task.lanes(dataset.splits[split], sizes), loaders[split]) for split in evaluated
    }
    per_step = max(phase.repeats for phase in task.phases())
    loader = loaders["train"] if isinstance(config.data, CustomDataSettings) else None
    prefetcher = Prefetcher(batches, loader, spec.slice_size, per_step, group)

    span = Span(spec.schedule_steps, batches.per_epoch / per_step)
    updaters = [Updater(phase, task.model, config, runtime, group, spec.slice_size, span) for phase in task.phases()]
    progress = Progress(batches_per_epoch=batches.per_epoch, evaluation="owed" if config.eval.at_start else "none")
    state = TrainingState(config, dataset.schema, spec.code, task.model, updaters, progress, group)
    if STATE_FILE in files:
        state.restore(files, warn)
        _forget_incomparable_scores(state, task, Config.model_validate_json(files[CONFIG_FILE]), warn)
    else:
        if MODEL_FILE in files:
            task.model.load_state_dict(stored_weights(files, averaged=False), strict=False)
        group.broadcast_tensors(task.model.state_dict().values())
    return Training(task, state, prefetcher, eval_splits, runtime)


def _forget_incomparable_scores(
    state: TrainingState, task: Task, saved_config: Config, warn: Callable[[str], None]
) -> None:
    """Starts the search for the best again, if the validations so far were made under other settings."""
    best = state.progress.overall_best
    changed = list(scoring_changes(saved_config, state.config))
    if best and (best.metric, best.mode) != best_metric(state.config, task):
        changed.append("eval.metric or eval.mode")
    if not changed:
        return
    if best:
        warn(f"{changed[0]} has changed, so the search for the best starts again. Step {best.step} is kept for good.")
    state.progress.retire_best()
    for updater in state.updaters:
        if updater.average:
            updater.average.forget_scores()
