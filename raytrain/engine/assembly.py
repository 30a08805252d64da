"""Builds all that one worker trains with, and loads its starting point."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from raytrain.config.settings import Config, scoring_changes
from raytrain.data.batches.base import LaneSizes
from raytrain.data.prepared.dataset import Dataset
from raytrain.engine.building import best_metric, build_batches, build_freezer, build_lanes, build_task
from raytrain.engine.checkpoint.frozen import FrozenFile, FrozenWeights
from raytrain.engine.checkpoint.state import TrainingState
from raytrain.engine.distributed.group import Group
from raytrain.engine.evaluation import EvalSplit
from raytrain.engine.lazy import initialize_lazy_modules
from raytrain.engine.progress import CONFIG_FILE, STATE_FILE, Progress, architecture_in
from raytrain.engine.runtime import Runtime
from raytrain.engine.sharding.passes import Passes
from raytrain.engine.sharding.shards import ModelShards
from raytrain.engine.step.activation_checkpointing import recompute_blocks
from raytrain.engine.step.feed import Feed, Prefetcher
from raytrain.engine.step.single_row import require_independent_slices
from raytrain.engine.step.snapshot import MutableState
from raytrain.engine.step.stream_feed import StreamFeed
from raytrain.engine.step.update import Updater
from raytrain.optim.freezing import Freezer
from raytrain.optim.schedules import Span
from raytrain.rng import CPU
from raytrain.runs.checkpoints import MODEL_FILE
from raytrain.tasks.modules import TaskModules
from raytrain.tasks.task import Task
from raytrain.user_code.code import Code
from raytrain.user_dataset.loaders import loaders_for
from raytrain.user_dataset.stream_batches import StreamBatches


@dataclass(frozen=True)
class TrainingSpec:
    """Says what to train, with the sizes that the driver has fixed."""

    config: Config
    dataset: Dataset
    code: Code
    slice_size: int
    schedule_steps: int
    frozen: FrozenFile | None
    rewritten: frozenset[str] = frozenset()
    """The parameters that the dry run has seen a forward pass write."""


@dataclass(frozen=True)
class Training:
    """Holds what `assemble` has built for the loop."""

    task: Task
    state: TrainingState
    freezer: Freezer
    feed: Feed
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
    frozen = FrozenWeights(spec.frozen, runtime.base_dtype)
    is_sharded = config.train.shard_model
    device = CPU if is_sharded else group.device
    task = build_task(config, dataset.schema, device, architecture_in(files), frozen.load_base, defers=is_sharded)
    batches = build_batches(config, task, dataset)
    initialize_lazy_modules(config, task, dataset, batches, device)
    if config.train.activation_checkpointing and not recompute_blocks(task.model):
        warn("train.activation_checkpointing found no blocks. Keep the model's in an nn.ModuleList or nn.Sequential.")
    modules = TaskModules(task)
    frozen.load(modules)
    passes = _shard(modules, frozen, group, warn) if is_sharded else None
    mutable = MutableState(modules, group.device)
    mutable.rewritten.update(spec.rewritten)
    require_independent_slices(mutable.root, max(group.world_size, config.cluster.max_workers))

    evaluated = [split for split in dataset.splits if split in (*config.eval.scheduled, *config.eval.final)]
    loaders = loaders_for(config, dataset, dict.fromkeys(["train", *evaluated]))
    sizes = LaneSizes(config.train.batch_size, spec.slice_size, config.eval.max_batches)
    eval_splits = {
        split: EvalSplit(split, build_lanes(config, task, dataset, split, sizes), loaders[split]) for split in evaluated
    }
    per_step = max(phase.repeats for phase in task.phases())
    own_slices = group.share(math.ceil(config.train.batch_size / spec.slice_size), in_turn=is_sharded)
    progress = Progress(batches_per_epoch=batches.per_epoch, evaluation="owed" if config.eval.at_start else "none")
    feeding = loaders["train"], spec.slice_size, own_slices, per_step, group, is_sharded
    streams = StreamFeed(batches, *feeding, progress) if isinstance(batches, StreamBatches) else None
    feed = streams or Prefetcher(batches, *feeding)

    span = Span(spec.schedule_steps, batches.per_epoch / per_step)
    freezer = build_freezer(config, task)
    updaters = [
        Updater(phase, freezer.parameters[phase.name], mutable, config, runtime, group, spec.slice_size, span, passes)
        for phase in task.phases()
    ]
    state = TrainingState(
        config, dataset.schema, spec.code, mutable, frozen, updaters, progress, group, passes, streams
    )
    if STATE_FILE in files:
        state.restore(files, warn)
        saved_config = Config.model_validate_json(files[CONFIG_FILE])
        _forget_incomparable_scores(state, task, saved_config, warn)
        if any(key.startswith("task.") for key in scoring_changes(saved_config, config)):
            progress.health.losses = {}  # A higher loss may now be right.
    else:
        if MODEL_FILE in files:
            state.task_state.load_with_weights(files, strict=False, read=state.read)
        mutable.broadcast(group, frozen)
    return Training(task, state, freezer, feed, eval_splits, runtime)


def _shard(modules: TaskModules, frozen: FrozenWeights, group: Group, warn: Callable[[str], None]) -> Passes:
    with group.tracker.doing("storing"):
        shards = ModelShards(modules, group)
    frozen.follow(shards)
    if not shards.blocks:
        warn(
            "train.shard_model found no blocks, so each worker gathers all the weights at once. "
            "Keep the model's in an nn.ModuleList or nn.Sequential."
        )
    return Passes(shards)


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
