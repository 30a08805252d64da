"""`check`, which tries a config on this machine before a cluster is paid for."""

import math
from dataclasses import asdict
from typing import Any

from raytrain.config.loading import ConfigSource, load_config
from raytrain.config.parsing import Override
from raytrain.config.settings import Config
from raytrain.errors import InputError
from raytrain.launch.failures import WorkerFailure
from raytrain.launch.on_ray.allocation import Allocation
from raytrain.launch.planning import planned
from raytrain.launch.slices import Slices, Slicing
from raytrain.tracking.terminal import Terminal


def check(config: ConfigSource, *overrides: Override, steps: int = 6, quiet: bool = False) -> dict[str, Any]:
    """Trains a few steps in this process, saves and restores, and says what to expect. The run is not touched."""
    settings = load_config(config, overrides)
    terminal = Terminal(quiet)
    if steps < 2:
        raise InputError(f"--steps cannot be {steps}. Use 2 or more.")
    with planned(settings, terminal, dry_run=True) as plan:
        from raytrain.engine.assembly import TrainingSpec
        from raytrain.engine.checking import check_steps
        from raytrain.engine.checkpoint.frozen import FrozenFile
        from raytrain.engine.runtime import Runtime, local_device

        workers, slices = _workers_here(settings, plan.slicing)
        slices.warn_of_idle_workers(workers, terminal.warn)
        runtime = Runtime.of(settings, local_device(_with_optional_gpu(settings)))
        device = "GPU" if runtime.device.type == "cuda" else "CPU"
        terminal.note(f"Trying {steps} steps, a save and a restore on this machine's {device}...")
        frozen = FrozenFile.open(plan.preflight.initial_home, plan.preflight.initial)
        spec = TrainingSpec(settings, plan.data.dataset, plan.code, slices.size, plan.preflight.steps, frozen)
        try:
            with runtime.applied():
                report = check_steps(spec, plan.preflight.initial, runtime, steps)
        except Exception as error:
            raise WorkerFailure.of(error, "The check").as_error() from error
    steps_left = plan.preflight.steps - report.first_step
    busiest_share = math.ceil(slices.count / workers) / slices.count
    evaluations = max(1, steps_left // (settings.eval.every_steps or report.steps_per_epoch))
    training_seconds = steps_left * report.step_seconds * busiest_share
    return {
        **asdict(report),
        "sound": all(map(math.isfinite, report.losses)) and (report.resumes_exactly or not runtime.exact),
        "exact": runtime.exact,
        "device": runtime.device.type,
        "workers": workers,
        "steps": plan.preflight.steps,
        "expected_seconds": training_seconds + evaluations * (report.evaluation_seconds or 0) / workers,
    }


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
