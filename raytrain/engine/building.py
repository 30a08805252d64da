"""From settings to a model and its task."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from raytrain.config.importing import construct
from raytrain.config.section import Choice, SettingError, suggestion
from raytrain.config.settings import Config
from raytrain.data.batches import Batches
from raytrain.data.dataset import Dataset
from raytrain.data.schema import Schema
from raytrain.engine.seeds import reseed
from raytrain.tasks.task import Mode, Task


def build_task(config: Config, schema: Schema, device: torch.device) -> Task:
    """The first weights are drawn on the CPU, so that they do not depend on the device."""
    offered = {**schema.facts(), "schema": schema, "evaluation": config.eval}
    reseed(torch.device("cpu"), config.run.seed, "weights")
    model = _construct(config, "model", nn.Module, offered=offered)
    task: Task = _construct(config, "task", Task, model.to(device), offered=offered)
    phases = [phase.name for phase in task.phases()]
    for name in config.optimizer.phases.keys() - phases:
        raise config.mistake(f"optimizer.phases.{name}", f"is not a phase of this task. {suggestion(name, phases)}")
    return task


def build_batches(config: Config, task: Task, dataset: Dataset) -> Batches:
    try:
        return task.batches(dataset.splits["train"], config.train.batch_size, config.run.seed)
    except SettingError as error:
        raise config.mistake(error.key, error.problem) from None


def best_metric(config: Config, task: Task) -> tuple[str, Mode] | None:
    """What decides the best checkpoint. Some tasks have no such figure."""
    name = (config.eval.metric or next(iter(task.metrics), "")).removeprefix("valid/")
    if not name:
        return None
    if name not in task.metrics:
        advice = suggestion(name, task.metrics) if task.metrics else "It has none; remove the key."
        raise config.mistake("eval.metric", f"is not a validation metric of this task. {advice}")
    return name, config.eval.mode or task.metrics[name]


def _construct(config: Config, section: str, expected: type, *leading: Any, offered: Mapping[str, Any]) -> Any:
    settings: Choice = getattr(config, section)
    try:
        built = construct(settings, *leading, offered=offered)
    except SettingError as error:
        raise config.mistake(f"{section}.{error.key}", error.problem) from None
    except RuntimeError as error:
        if "allocate memory" not in str(error) and "size calculation overflowed" not in str(error):
            raise
        raise config.mistake(section, "does not fit in this machine's memory. Make it narrower or shallower.") from None
    if not isinstance(built, expected):
        raise config.mistake(f"{section}.kind", f"must make a {expected.__name__}, not a {type(built).__name__}.")
    return built
