"""Adds up what one worker needs under some settings, and finds the settings that fit a device."""

import bisect
import math
from dataclasses import dataclass, replace

import torch

from raytrain.config.settings import Config
from raytrain.engine.distributed.shared_memory import MAX_RANKS
from raytrain.engine.dry_run import needs_dry_run
from raytrain.engine.memory.survey import Pass, Survey
from raytrain.engine.runtime import host_memory

_USABLE_SHARE = 0.9  # The estimate may be low, and an allocator leaves gaps.
_GPU_OVERHEAD = 1_200_000_000  # CUDA's context, the libraries' workspaces, and a chunk of logits.
# On a CPU: Python with torch and Ray, transformers, and FSDP2. benchmarks/sharding.py compares the sum with real peaks.
_CPU_OVERHEAD = 520_000_000
_PACKAGE_OVERHEAD = 120_000_000
_SHARDING_OVERHEAD = 200_000_000
_HEAP_GAPS = 0.35  # What malloc holds on to, as a share of what a step allocates and frees.
_MOST_WORKERS = 1024


@dataclass(frozen=True)
class Arrangement:
    """Holds the settings that decide how much memory a given model takes."""

    workers: int
    slice_size: int
    is_sharded: bool
    recomputes: bool

    @classmethod
    def of(cls, config: Config, workers: int, slice_size: int) -> "Arrangement":
        return cls(workers, slice_size, config.train.shard_model, config.train.activation_checkpointing)


@dataclass(frozen=True)
class Needs:
    """Counts the bytes that the busiest worker needs on its device. The fields are keys of `raytrain check --json`."""

    weights: int
    gradients: int
    optimizer: int
    """With the average of the weights."""
    activations: int | None
    """None if the task cannot run without values."""
    checkpoint: int
    """The copy that a save writes from. It is in main memory, so it is no part of a GPU's total."""
    other: int
    """The process itself, and the gathered blocks of a sharded model."""
    total: int
    """It is below the sum, since gradients take the place of activations in the backward pass."""


def needs_of(survey: Survey, arrangement: Arrangement) -> Needs:
    config = survey.config
    workers = arrangement.workers
    ranks = workers if arrangement.is_sharded else 1
    is_gpu = survey.runtime.device.type == "cuda"
    trained = survey.trained.on(ranks)
    measured = survey.slice_pass(arrangement.slice_size, arrangement.recomputes, arrangement.is_sharded)
    activations, with_gradients = measured or Pass(0, survey.trained.on(1))
    slices = math.ceil(config.train.batch_size / arrangement.slice_size)
    other = _GPU_OVERHEAD
    if not is_gpu:
        other = _CPU_OVERHEAD + _PACKAGE_OVERHEAD * bool(config.model.package)
        other += _SHARDING_OVERHEAD * arrangement.is_sharded + int(_HEAP_GAPS * (activations + trained))
    if arrangement.is_sharded:
        gradients = trained * max(min(done, slices).bit_count() for done in range(workers, slices + workers, workers))
        block = survey.largest_block
        rest = survey.outside_blocks
        # A block's weights, the next one's, its gradient, and what is sent and received of that and of the last.
        other += rest + max(6 * block, 2 * rest)
        step = gradients + activations
    else:
        own = math.ceil(slices / workers)
        earlier = own.bit_length() - 1 if survey.runtime.exact else min(1, own - 1)
        shared = 2 if not is_gpu and 1 < workers <= MAX_RANKS else 0
        gradients = trained * (1 + earlier + shared)
        step = gradients - trained + max(trained, with_gradients)
    weights = survey.weights.on(ranks)
    optimizer = survey.optimizer.on(workers if config.train.shard_optimizer else ranks) + survey.average.on(ranks)
    checkpoint = survey.checkpoint.on(ranks)
    on_host = checkpoint + survey.saved_weights.on(ranks) * needs_dry_run(config)
    total = weights + optimizer + step + other + (0 if is_gpu else on_host)
    return Needs(weights, gradients, optimizer, measured.activations if measured else None, checkpoint, other, total)


def fits(survey: Survey, arrangement: Arrangement, capacity: float) -> bool:
    return needs_of(survey, arrangement).total <= _USABLE_SHARE * capacity


def largest_slice(survey: Survey, arrangement: Arrangement, capacity: float) -> int | None:
    """Returns the largest slice, up to the arrangement's, that fits and makes as few rounds as any of its size can."""
    if fits(survey, arrangement, capacity):
        return arrangement.slice_size
    per_worker = math.ceil(survey.config.train.batch_size / arrangement.workers)
    even = {math.ceil(per_worker / rounds) for rounds in range(1, per_worker + 1)}
    sizes = sorted(size for size in even if size < arrangement.slice_size)
    fitting = bisect.bisect(
        sizes, False, key=lambda size: not fits(survey, replace(arrangement, slice_size=size), capacity)
    )
    return sizes[fitting - 1] if fitting else None


def way_to_fit(survey: Survey, given: Arrangement, capacity: float) -> str:
    """Names the settings that make a worker fit, and prefers those that cost the least time."""
    frugal = replace(given, recomputes=survey.has_blocks)
    choices = [given, frugal]
    if survey.can_shard():
        choices += [replace(given, is_sharded=True), replace(frugal, is_sharded=True)]
        counts = (given.workers << doublings for doublings in range(1, (_MOST_WORKERS // given.workers).bit_length()))
        choices += [replace(frugal, is_sharded=True, workers=workers) for workers in counts]
    for choice in dict.fromkeys(choices):
        most = min(choice.slice_size, math.ceil(survey.config.train.batch_size / choice.workers))
        size = largest_slice(survey, replace(choice, slice_size=most), capacity)
        if size and most * choice.workers < 2 * survey.config.train.batch_size:
            changes = {
                "train.shard_model=true": choice.is_sharded > given.is_sharded,
                f"cluster.workers={choice.workers}": choice.workers > given.workers,
                "train.activation_checkpointing=true": choice.recomputes > given.recomputes,
                f"train.micro_batch_size={size}": size < given.slice_size,
            }
            return f"It fits with {' '.join(change for change, is_made in changes.items() if is_made)}."
    adapters = "" if survey.config.model.lora else "model.lora=true, "
    return f"Neither smaller slices nor sharding is enough. Use {adapters}a smaller model, or a larger device."


def capacity_of(device: torch.device, config: Config, workers_here: int) -> int:
    """Returns one worker's share of a device of this machine. `workers_here` counts those that share the device."""
    if device.type == "cuda":
        total: int = torch.cuda.get_device_properties(device).total_memory
        return int(total * (config.cluster.gpu_memory_fraction or 1 / workers_here))
    return host_memory() // workers_here
