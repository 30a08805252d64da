"""Trying a config before paying for it."""

import math
from dataclasses import asdict
from typing import Any

from raytrain.config.loading import ConfigSource, load_config
from raytrain.config.parsing import Override
from raytrain.config.settings import Config
from raytrain.errors import InputError
from raytrain.launch.failures import WorkerFailure
from raytrain.launch.on_ray.sizing import on_this_machine
from raytrain.launch.planning import planned
from raytrain.launch.slices import Slices, Slicing, idle_workers
from raytrain.tracking.terminal import Terminal


def check(config: ConfigSource, *overrides: Override, steps: int = 6, quiet: bool = False) -> dict[str, Any]:
    """Trains a few steps in this process, saves and restores, and says what to expect. The run is not touched."""
    settings, terminal = load_config(config, overrides), Terminal(quiet)
    if steps < 2:
        raise InputError(f"--steps cannot be {steps}. Use 2 or more.")
    with planned(settings, terminal, trial=True) as plan:
        from raytrain.engine.assembly import TrainingSpec
        from raytrain.engine.dry_run import dry_run
        from raytrain.engine.runtime import Runtime, local_device

        workers, slices = _workers_here(settings, plan.slicing)
        if idle := idle_workers(slices, workers):
            terminal.warn(idle)
        # A config for a GPU cluster is often checked on a laptop.
        here = settings.cluster.model_copy(
            update={"gpus_per_worker": None if settings.cluster.gpus_per_worker else settings.cluster.gpus_per_worker}
        )
        runtime = Runtime.of(settings, local_device(settings.model_copy(update={"cluster": here})))
        device = "GPU" if runtime.device.type == "cuda" else "CPU"
        terminal.note(f"Trying {steps} steps, a save and a restore on this machine's {device}...")
        blueprint = TrainingSpec(settings, plan.data.dataset, plan.code, slices.size, plan.preflight.steps)
        try:
            with runtime.applied():
                found = dry_run(blueprint, plan.preflight.initial, runtime, steps)
        except Exception as error:
            raise WorkerFailure.of(error, "The check").as_error() from error
    to_do = plan.preflight.steps - found.first_step
    share = math.ceil(slices.count / workers) / slices.count
    evaluations = max(1, to_do // (settings.eval.every_steps or found.steps_per_epoch))
    return {
        **asdict(found),
        "sound": all(map(math.isfinite, found.losses)) and (found.resumes_exactly or not runtime.exact),
        "exact": runtime.exact,
        "device": runtime.device.type,
        "workers": workers,
        "steps": plan.preflight.steps,
        "expected_seconds": to_do * found.step_seconds * share
        + evaluations * (found.evaluation_seconds or 0) / workers,
    }


def _workers_here(config: Config, slicing: Slicing) -> tuple[int, Slices]:
    """`auto` is counted on this machine."""
    cluster = config.cluster
    if cluster.launcher == "local":
        return 1, slicing(1)
    if cluster.workers != "auto":
        return cluster.max_workers, slicing(cluster.max_workers)
    sizing = on_this_machine(cluster, slicing)
    return sizing.workers, sizing.slices
