"""`check`, which tries a config on this machine before a cluster is paid for."""

import math
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from raytrain.config.loading import ConfigSource, load_config
from raytrain.config.parsing import Override
from raytrain.config.settings import Config
from raytrain.data.batches.base import UNKNOWN_EPOCH
from raytrain.errors import InputError
from raytrain.launch.failures import WorkerFailure
from raytrain.launch.machine import cores
from raytrain.launch.on_ray.allocation import Allocation
from raytrain.launch.planning import planned
from raytrain.launch.preflight import Preflight
from raytrain.launch.slices import Slices, Slicing
from raytrain.tracking.terminal import Terminal

if TYPE_CHECKING:
    from raytrain.engine.checking import CheckReport
    from raytrain.engine.memory.survey import Survey
    from raytrain.engine.runtime import Runtime

_STEPS = 6
_MOST_SHARDED_BYTES = 2_000_000_000


def check(
    config: ConfigSource,
    *overrides: Override,
    steps: int | None = None,
    memory: float | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Says what each worker will need, and tries a few steps, a save and a restore here. The run is not touched.

    Without `steps` it tries six, unless the model is too large for this process. `memory` is a worker's device, in GB.
    """
    settings = load_config(config, overrides)
    terminal = Terminal(quiet)
    if steps is not None and steps < 2 and steps != 0:
        raise InputError(f"--steps cannot be {steps}. Use 2 or more, or 0 to learn only the sizes.")
    if memory is not None and not 0 < memory < math.inf:
        raise InputError(f"--memory cannot be {memory}. Give the gigabytes of one worker's device, such as 80.")
    with planned(settings, terminal, dry_run=True) as plan:
        from raytrain.engine.assembly import TrainingSpec
        from raytrain.engine.checking import CheckReport, check_steps
        from raytrain.engine.checkpoint.frozen import FrozenFile
        from raytrain.engine.memory.survey import Survey
        from raytrain.engine.runtime import Runtime, local_device
        from raytrain.engine.sharding.shards import process_group_for

        preflight = plan.preflight
        workers, slices = _workers_here(settings, plan.slicing)
        slices.warn_of_idle_workers(workers, terminal.warn)
        runtime = Runtime.of(settings, local_device(_with_optional_gpu(settings)))
        frozen = FrozenFile.open(preflight.initial_home, preflight.initial)
        spec = TrainingSpec(settings, plan.data.dataset, plan.code, slices.size, preflight.steps, frozen)
        survey = Survey(spec, preflight.initial, runtime.as_configured(settings))
        sizes = _sizes(survey, runtime, workers, slices.size, memory)
        slices = replace(slices, size=sizes["slice_size"])
        if steps is None:
            steps = _STEPS if _suits_this_process(survey.on(runtime), slices.size) else 0
        del survey
        report = CheckReport()
        if steps:
            device = "GPU" if runtime.device.type == "cuda" else "CPU"
            terminal.note(f"Trying {steps} steps, a save and a restore on this machine's {device}...")
            try:
                with runtime.applied(), process_group_for(settings.train.shard_model):
                    report = check_steps(replace(spec, slice_size=slices.size), preflight.initial, runtime, steps)
            except Exception as error:
                raise WorkerFailure.of(error, "The check").as_error() from error
    is_broken = not all(map(math.isfinite, report.losses)) or (report.resumes_exactly is False and runtime.exact)
    return {
        **asdict(report),
        **sizes,
        "checkpoint_bytes": report.checkpoint_bytes or sizes["checkpoint_bytes"],
        "sound": not is_broken and not (memory and sizes["memory_advice"]),
        "exact": runtime.exact,
        "device": runtime.device.type,
        "workers": workers,
        "steps_per_epoch": None
        if preflight.batches_per_epoch == UNKNOWN_EPOCH
        else preflight.batches_per_epoch / preflight.batches_per_step,
        "first_step": preflight.first_step,
        "steps": preflight.steps,
        "expected_seconds": _expected_seconds(settings, preflight, report, workers, slices),
    }


def _sizes(survey: "Survey", here: "Runtime", workers: int, slice_size: int, gigabytes: float | None) -> dict[str, Any]:
    """Compares a worker's needs with its device. Only the user knows one that this machine lacks."""
    from raytrain.engine.memory.needs import Arrangement, capacity_of, fits, largest_slice, needs_of, way_to_fit

    config = survey.config
    device = survey.runtime.device
    capacity = round(gigabytes * 1e9) if gigabytes else None
    if capacity is None and device == here.device:
        sharing = min(workers, cores()) if device.type == "cpu" else int(1 / (config.cluster.gpus_per_worker or 1))
        capacity = capacity_of(device, config, max(1, sharing))
    arrangement = Arrangement.of(config, workers, slice_size)
    if capacity and config.train.micro_batch_size == "auto":
        arrangement = replace(arrangement, slice_size=largest_slice(survey, arrangement, capacity) or 1)
    needs = asdict(needs_of(survey, arrangement))
    is_short = capacity and not fits(survey, arrangement, capacity)
    return {
        "parameters": survey.parameters,
        "trained_parameters": survey.trained_parameters,
        "slice_size": arrangement.slice_size,
        "memory_bytes": needs.pop("total"),
        "memory": needs,
        "memory_device": device.type,
        "device_bytes": capacity,
        "memory_advice": way_to_fit(survey, arrangement, capacity) if capacity and is_short else None,
        "checkpoint_bytes": survey.checkpoint.on(1),
    }


def _suits_this_process(survey: "Survey", slice_size: int) -> bool:
    """Whether to train here without being asked. A model that is sharded is not to be allocated, unless it is small."""
    from raytrain.engine.memory.needs import Arrangement, capacity_of, fits

    if survey.config.train.shard_model and survey.weights.on(1) + survey.checkpoint.on(1) > _MOST_SHARDED_BYTES:
        return False
    capacity = capacity_of(survey.runtime.device, survey.config, 1)
    return fits(survey, Arrangement.of(survey.config, 1, slice_size), capacity)


def _expected_seconds(
    config: Config, preflight: Preflight, report: "CheckReport", workers: int, slices: Slices
) -> float | None:
    if report.step_seconds is None:
        return None
    steps_left = preflight.steps - preflight.first_step
    busiest_share = math.ceil(slices.count / workers) / slices.count
    interval = config.eval.every_steps or preflight.batches_per_epoch / preflight.batches_per_step
    evaluation_seconds = max(1, steps_left // interval) * (report.evaluation_seconds or 0) / workers
    return steps_left * report.step_seconds * busiest_share + evaluation_seconds


def _with_optional_gpu(config: Config) -> Config:
    """Lets a config that asks for GPUs fall back to the CPU, since it is often checked on a laptop."""
    if not config.cluster.gpus_per_worker:
        return config
    return config.model_copy(update={"cluster": config.cluster.model_copy(update={"gpus_per_worker": None})})


def _workers_here(config: Config, slicing: Slicing) -> tuple[int, Slices]:
    """Returns the workers and slices that the run would have, with `auto` counted on this machine."""
    cluster = config.cluster
    if cluster.launcher == "local":
        return 1, slicing(1)
    if cluster.workers != "auto":
        return cluster.max_workers, slicing(cluster.max_workers)
    allocation = Allocation.on_this_machine(cluster, slicing)
    return allocation.workers, allocation.slices
