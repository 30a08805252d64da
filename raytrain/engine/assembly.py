"""Puts together all that one worker trains with."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import safetensors.torch

from raytrain.config.comparing import scoring_changes
from raytrain.config.settings import Config
from raytrain.data.batches.base import LaneSizes
from raytrain.data.prepared.dataset import Dataset
from raytrain.engine.building import best_metric, build_batches, build_task
from raytrain.engine.checkpoint.state import TrainingState
from raytrain.engine.checkpoint.weights import MODEL_FILE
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
    config: Config
    dataset: Dataset
    code: Code
    slice_size: int
    schedule_steps: int


@dataclass(frozen=True)
class Training:
    task: Task
    state: TrainingState
    feed: Prefetcher
    trials: dict[str, EvalSplit]
    """The splits that are evaluated."""
    runtime: Runtime


def assemble(
    plan: TrainingSpec, files: dict[str, bytes], runtime: Runtime, group: Group, warn: Callable[[str], None]
) -> Training:
    """`files` are a checkpoint's, or the weights that `init` has chosen, or none."""
    config, dataset = plan.config, plan.dataset
    task = build_task(config, dataset.schema, group.device, json.loads(files.get(ARCHITECTURE_FILE, "null")))
    if config.train.activation_checkpointing and not recompute_blocks(task.model):
        warn("train.activation_checkpointing found no blocks. Keep the model's in an nn.ModuleList or nn.Sequential.")
    batches = build_batches(config, task, dataset)
    evaluated = [split for split in dataset.splits if split in (*config.eval.scheduled, *config.eval.final)]
    loaders = loaders_for(config, dataset, dict.fromkeys(["train", *evaluated]))
    sizes = LaneSizes(config.train.batch_size, plan.slice_size, config.eval.max_batches)
    trials = {split: EvalSplit(split, task.lanes(dataset.splits[split], sizes), loaders[split]) for split in evaluated}
    per_step = max(phase.repeats for phase in task.phases())
    span = Span(plan.schedule_steps, batches.per_epoch / per_step)
    updaters = [Updater(phase, task.model, config, runtime, group, plan.slice_size, span) for phase in task.phases()]
    progress = Progress(batches_per_epoch=batches.per_epoch, evaluation="owed" if config.eval.at_start else "none")
    state = TrainingState(config, dataset.schema, plan.code, task.model, updaters, progress, group)
    if STATE_FILE in files:
        state.restore(files, warn)
        _keep_scores_comparable(state, Config.model_validate_json(files[CONFIG_FILE]), best_metric(config, task), warn)
    else:
        if MODEL_FILE in files:
            task.model.load_state_dict(safetensors.torch.load(files[MODEL_FILE]), strict=False)
        group.broadcast_tensors(0, task.model.state_dict().values())
    return Training(
        task, state, Prefetcher(batches, loaders["train"], plan.slice_size, per_step, group), trials, runtime
    )


def _keep_scores_comparable(
    state: TrainingState, before: Config, metric: tuple[str, str] | None, warn: Callable[[str], None]
) -> None:
    """A validation is never weighed against one that was made under other settings."""
    best = state.progress.closing_best or state.progress.best
    changed = list(scoring_changes(before, state.config))
    if best and (best.metric, best.mode) != metric:
        changed.append("eval.metric or eval.mode")
    if not changed:
        return
    if best:
        warn(f"{changed[0]} has changed, so the search for the best starts again. Step {best.step} is kept for good.")
    state.progress.retire_best()
    for updater in state.updaters:
        if updater.average:
            updater.average.forget_scores()
