"""From settings to a model, its task, its batches and its optimizers."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from raytrain.config.data import RowSettings
from raytrain.config.importing import construct
from raytrain.config.section import Choice, SettingError, suggestion
from raytrain.config.settings import Config
from raytrain.data.batches.base import Batches
from raytrain.data.batches.rows import WeightedRows, row_weights
from raytrain.data.images.schema import ImageSchema
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.schema import Schema
from raytrain.engine.out_of_memory import is_out_of_memory
from raytrain.optim.optimizer import Optimizer, Parameters
from raytrain.optim.schedules import Span
from raytrain.rng import CPU, reseed
from raytrain.tasks.task import Mode, Task
from raytrain.user_code.tracebacks import own_faults_explained


def build_task(
    config: Config, schema: Schema, device: torch.device, architecture: dict[str, Any] | None = None
) -> Task:
    """The first weights are drawn on the CPU, so that they do not depend on the device."""
    offered = {**schema.offered(), "evaluation": config.eval, "data": config.data, "architecture": architecture}
    if config.task.data_kind == "images" and not isinstance(offered["schema"], ImageSchema):
        problem = f"is {config.task.kind}, which needs samples of an image (channels, height, width) and a class"
        raise config.mistake("task.kind", f"{problem}. Name a task of your own.")
    if config.model.family and (config.model.family == "language") != ("vocabulary_size" in offered):
        raise config.mistake(
            "model.kind", f"is {config.model.kind}, which cannot read this data. Name a model of your own."
        )
    reseed(CPU, config.run.seed, "weights")
    model = _construct(config, "model", nn.Module, offered=offered)
    task: Task = _construct(config, "task", Task, model.to(device), offered=offered)
    if not isinstance(getattr(task, "model", None), nn.Module):
        raise config.mistake("task.kind", "makes a task without a model. Call super().__init__(model) in its __init__.")
    task.model.to(device)  # The task may have added to it.
    _require_optimizer_fits(config, task)
    return task


def build_batches(config: Config, task: Task, dataset: Dataset) -> Batches:
    split, size, seed = dataset.splits["train"], config.train.batch_size, config.run.seed
    with explained(config):
        if isinstance(config.data, RowSettings) and config.data.sampling != "shuffled":
            return WeightedRows(split, size, seed, row_weights(config.data, dataset.schema, split))
        return task.batches(split, size, seed)


def build_optimizer(config: Config, phase: str, model: nn.Module, parameters: Parameters, span: Span) -> Optimizer:
    layers = dict(model.named_modules())
    edges = [name for name, layer in layers.items() if isinstance(layer, nn.Embedding)]
    edges += [name for name, layer in layers.items() if isinstance(layer, nn.Linear)][-1:]
    with explained(config, "optimizer."), own_faults_explained("The optimizer"):
        return Optimizer(config.optimizer.for_phase(phase), parameters, span, {f"{name}.weight" for name in edges})


def best_metric(config: Config, task: Task) -> tuple[str, Mode] | None:
    """What decides the best checkpoint. Some tasks have no such figure."""
    name = (config.eval.metric or next(iter(task.metrics), "")).removeprefix("valid/")
    if not name:
        return None
    if name not in task.metrics and not (config.eval.mode and ":" in config.task.kind):
        advice = suggestion(name, task.metrics) if task.metrics else "It has none; remove the key."
        own = " For another of your task's, also set eval.mode." * (":" in config.task.kind)
        raise config.mistake("eval.metric", f"is not a validation metric of this task. {advice}{own}")
    return name, config.eval.mode or task.metrics[name]


@contextlib.contextmanager
def explained(config: Config, prefix: str = "") -> Iterator[None]:
    """Gives a mistake in a setting its file and line."""
    try:
        yield
    except SettingError as error:
        raise config.mistake(f"{prefix}{error.key}", error.problem) from None


def _require_optimizer_fits(config: Config, task: Task) -> None:
    phases = [phase.name for phase in task.phases()]
    for name in config.optimizer.phases.keys() - phases:
        raise config.mistake(f"optimizer.phases.{name}", f"is not a phase of this task. {suggestion(name, phases)}")
    names, trains = task.model.state_dict().keys(), False
    for phase in task.phases():
        settings = config.optimizer.for_phase(phase.name)
        rules = {"freeze": settings.freeze, **{f"groups.{name}": group for name, group in settings.groups.items()}}
        with explained(config, "optimizer."):
            for key, rule in rules.items():
                if rule:
                    rule.require_matches(names, key)
        lasting = settings.freeze if settings.freeze and settings.freeze.holds(2**62, 2**62) else None
        trains |= any(
            each.requires_grad and not (lasting and lasting.takes(name)) for name, each in task.model.named_parameters()
        )
    if not trains:
        advice = "Narrow optimizer.freeze, or give it until_step." if config.optimizer.freeze else "Give it one."
        raise config.mistake("model", f"has no parameter that would train. {advice}")


def _construct(config: Config, section: str, expected: type, *leading: Any, offered: Mapping[str, Any]) -> Any:
    settings: Choice = getattr(config, section)
    with explained(config, f"{section}."), own_faults_explained(settings.kind):
        try:
            built = construct(settings, *leading, offered=offered)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise config.mistake(
                section, "does not fit in this machine's memory. Make it narrower or shallower."
            ) from None
    if not isinstance(built, expected):
        raise config.mistake(f"{section}.kind", f"must make a {expected.__name__}, not a {type(built).__name__}.")
    return built
