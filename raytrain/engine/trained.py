"""A checkpoint's model, rebuilt from the checkpoint alone."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from raytrain.config.checking import check_stored
from raytrain.config.importing import extend_search_path
from raytrain.config.loading import load_config
from raytrain.config.parsing import Override
from raytrain.config.section import Custom
from raytrain.config.settings import Config, flatten, show
from raytrain.data.schema import SCHEMA_FILE, Schema, parse_schema
from raytrain.engine.building import build_task
from raytrain.engine.runtime import Runtime, local_device
from raytrain.engine.state import CONFIG_FILE, MODEL_FILE, load_weights
from raytrain.errors import InputError
from raytrain.runs.folder import RunFolder
from raytrain.tasks.task import Task


@dataclass(frozen=True)
class Trained:
    step: int
    stored: Config
    config: Config
    """The stored settings with the caller's overrides."""
    schema: Schema
    task: Task
    runtime: Runtime


def open_trained(
    run: RunFolder, which: str | int, overrides: Iterable[Override], trust: bool, warn: Callable[[str], None]
) -> Trained:
    checkpoint = run.checkpoints.choose(which, warn, lambda file: file in (MODEL_FILE, CONFIG_FILE, SCHEMA_FILE))
    values = checkpoint.json(CONFIG_FILE)
    stored = check_stored(values, run)
    # The run may have trained on other hardware than is here.
    here = {"run.dir": "run", "cluster.gpus_per_worker": None}
    config = load_config(values, [here, *overrides])
    config = config.model_copy(update={"run": config.run.model_copy(update={"dir": run.location.url})})
    fixed, given = flatten(stored.model.values()), flatten(config.model.values())
    for key in (key for key in given if given[key] != fixed.get(key)):
        raise config.mistake(f"model.{key}", f"cannot change: the checkpoint has {show(fixed.get(key))}. Remove it.")
    if custom := [section.kind for section in (config.model, config.task) if isinstance(section, Custom)]:
        if not trust:
            raise InputError(
                f"{run} names the code {' and '.join(custom)}, and opening it would run that code. "
                "If you trust the run, pass --trust (in Python, trust=True)."
            )
        extend_search_path([os.getcwd()])
    schema = parse_schema(checkpoint.files[SCHEMA_FILE])
    runtime = Runtime.of(config, local_device(config))
    with torch.random.fork_rng([]):
        task = build_task(config, schema, runtime.device)
    load_weights(task.model, checkpoint.files[MODEL_FILE])
    task.model.eval()
    return Trained(checkpoint.name.step, stored, config, schema, task, runtime)
