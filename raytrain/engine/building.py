"""Builds a model, its task, its batches and its optimizers from the settings."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from raytrain.config.attacks import CustomAttackSettings
from raytrain.config.data import RowSettings
from raytrain.config.importing import instantiate
from raytrain.config.section import Choice, Custom, SettingError, suggestion
from raytrain.config.settings import Config
from raytrain.data.batches.base import Batches, Lanes, LaneSizes
from raytrain.data.batches.pieces import PieceRows, trained_pieces
from raytrain.data.batches.ragged import CollatedBatches, Collation, collated_lanes
from raytrain.data.batches.rows import WeightedRows, row_weights
from raytrain.data.images.schema import ImageSchema
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.schema import Schema
from raytrain.data.sequences.schema import SequenceSchema
from raytrain.deferred import DeferredTensor, DeferringMode, computed
from raytrain.engine.progress import ARCHITECTURE_FILE
from raytrain.engine.runtime import is_out_of_memory
from raytrain.engine.sharding.layout import require_shardable, views_of_weights
from raytrain.errors import InputError
from raytrain.models.lora import add_adapters
from raytrain.optim.freezing import Freezer
from raytrain.optim.optimizer import Optimizer, Parameters
from raytrain.optim.schedules import Span
from raytrain.rng import CPU, reseed
from raytrain.tasks.custom_attack import require_callable
from raytrain.tasks.fidelity import Features
from raytrain.tasks.modules import HELD, TaskModules
from raytrain.tasks.pairing import require_readable
from raytrain.tasks.task import Mode, Task
from raytrain.user_code.importer import user_code_errors
from raytrain.user_dataset.stream_batches import StreamBatches, stream_lanes

_FOREVER = 2**62


def build_task(
    config: Config,
    schema: Schema,
    device: torch.device,
    architecture: dict[str, Any] | None = None,
    load_base: Callable[[nn.Module], None] = lambda _: None,
    defers: bool = False,
) -> Task:
    """Builds the model and its task. The first weights are drawn on the CPU, so they do not depend on the device.

    With `defers`, large parameters get no memory yet, and `device` must be the CPU. A constructor that needs their
    memory, for example to fill it through NumPy, is run again without that.
    """
    require_readable(config, schema)
    build = partial(_build, config, schema, device, architecture, load_base)
    try:
        task = build(DeferringMode if defers else contextlib.nullcontext)
    except Exception as error:
        if not defers or (isinstance(error, InputError) and not config.references()):
            raise
        task = build(contextlib.nullcontext)
    modules = TaskModules(task).to(device)
    for buffer in modules.buffers():
        if not nn.parameter.is_lazy(buffer) and buffer.layout == torch.strided and 0 in buffer.stride():
            buffer.data = buffer.contiguous()  # Nothing can be copied into an expanded tensor.
    _check_optimizer_settings(config, task, modules)
    if config.train.shard_model:
        require_shardable(config, modules)
    return task


def build_batches(config: Config, task: Task, dataset: Dataset) -> Batches:
    split = dataset.splits["train"]
    size = config.train.batch_size
    seed = config.run.seed
    if "train" in dataset.streams:
        return StreamBatches(config, dataset.streams["train"])
    with locate_setting_errors(config):
        if isinstance(config.data, RowSettings) and config.data.sampling != "shuffled":
            batches: Batches = WeightedRows(split, size, seed, row_weights(config.data, dataset.schema, split))
        elif dataset.pieces and type(task).batches is Task.batches:
            batches = PieceRows(split, size, seed, *trained_pieces(dataset.pieces))
        else:
            batches = task.batches(split, size, seed)
    collation = _collation(task, dataset.schema, steady=bool(config.train.compile))
    return CollatedBatches(batches, collation) if collation else batches


def build_lanes(config: Config, task: Task, dataset: Dataset, split: str, sizes: LaneSizes) -> Lanes:
    if split in dataset.streams:
        return stream_lanes(config, split, dataset.streams[split], sizes)
    lanes = task.lanes(dataset.splits[split], sizes)
    collation = _collation(task, dataset.schema, steady=False)
    return collated_lanes(lanes, collation) if collation else lanes


def architecture_files(config: Config, model: nn.Module, marks: Mapping[str, Any] = {}) -> dict[str, bytes]:
    """Returns the file that rebuilds a published model without its source. A task may have wrapped that model."""
    for module in model.modules():
        if config.model.package and (architecture := getattr(module, "architecture", None)):
            return {ARCHITECTURE_FILE: json.dumps({**architecture, **marks}, indent=1).encode()}
    return {}


def build_freezer(config: Config, task: Task) -> Freezer:
    modules = TaskModules(task)
    members = {phase.name: modules.members_of(phase) for phase in task.phases()}
    rules = {name: config.optimizer.for_phase(name).freezes() for name in members}
    return Freezer(modules, members, rules, left_out=modules.base())


def build_optimizer(config: Config, phase: str, model: nn.Module, parameters: Parameters, span: Span) -> Optimizer:
    layers = dict(model.named_modules())
    embeddings = [name for name, layer in layers.items() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
    linears = [
        name for name, layer in layers.items() if isinstance(layer, nn.Linear) and not name.startswith(f"{HELD}.")
    ]
    linears = [name for name in linears if ".lora_" not in name]
    outer_weights = {f"{name}.weight" for name in embeddings + linears[-1:]}
    with locate_setting_errors(config, "optimizer."), user_code_errors("The optimizer"):
        return Optimizer(config.optimizer.for_phase(phase), parameters, span, outer_weights)


def require_evaluable(config: Config, schema: Schema) -> None:
    """Imports the attacks and tries the feature model, which would otherwise first be met at an evaluation."""
    for section in ("task", "eval"):
        if isinstance(attack := getattr(getattr(config, section), "attack", None), CustomAttackSettings):
            with locate_setting_errors(config, f"{section}.attack."):
                require_callable(attack)
    images = schema.offered()["schema"]
    if config.eval.features and isinstance(images, ImageSchema):
        height, width, channels = images.shape
        with torch.no_grad():
            Features(config.eval.features)(torch.zeros(2, channels, height, width))


def best_metric(config: Config, task: Task) -> tuple[str, Mode] | None:
    """Returns the name and the mode of the metric that decides the best checkpoint. Some tasks have none."""
    name = (config.eval.metric or next(iter(task.metrics), "")).removeprefix("valid/")
    if not name:
        return None
    is_custom = isinstance(config.task, Custom)
    if name not in task.metrics and not (is_custom and config.eval.mode):
        advice = suggestion(name, task.metrics) if task.metrics else "It has none; remove the key."
        if is_custom:
            advice += " For another of your task's, also set eval.mode."
        raise config.mistake("eval.metric", f"is not a validation metric of this task. {advice}")
    return name, config.eval.mode or task.metrics[name]


@contextlib.contextmanager
def locate_setting_errors(config: Config, prefix: str = "") -> Iterator[None]:
    """Turns a SettingError from the block into an error that names the setting's file and line."""
    try:
        yield
    except SettingError as error:
        raise config.mistake(f"{prefix}{error.key}", error.problem) from None


def _build(
    config: Config,
    schema: Schema,
    device: torch.device,
    architecture: dict[str, Any] | None,
    load_base: Callable[[nn.Module], None],
    mode: Callable[[], contextlib.AbstractContextManager[Any]],
) -> Task:
    offered = {**schema.offered(), "evaluation": config.eval, "data": config.data, "architecture": architecture}
    reseed(CPU, config.run.seed, "weights")
    with mode():
        model = _construct(config, "model", nn.Module, offered=offered)
        _enter_training_mode(model)
        if config.model.lora:
            with locate_setting_errors(config, "model."):
                add_adapters(model, config.model.lora)
    _compute_all_but_parameters(model)
    load_base(model.to(device))
    with mode() if config.task.references() else contextlib.nullcontext():  # A task may build a teacher.
        task: Task = _construct(config, "task", Task, model, offered=offered)
    if not isinstance(getattr(task, "model", None), nn.Module):
        raise config.mistake("task.kind", "makes a task without a model. Call super().__init__(model) in its __init__.")
    if config.model.lora and model not in set(task.model.modules()):
        raise config.mistake("model.lora", "adapts a model that the task does not keep in self.model. Keep it there.")
    is_built_in = not config.model.package and not config.model.references()
    if not config.task.references() and getattr(model, "capturable", is_built_in) is True:
        task.capturable = True
    _compute_all_but_parameters(TaskModules(task), task)
    return task


def _compute_all_but_parameters(model: nn.Module, *others: object) -> None:
    """Gives memory to the deferred buffers and attributes, such as a causal mask, which every rank needs whole."""
    owners = [*map(vars, (*model.modules(), *others)), *(module._buffers for module in model.modules())]
    if any(isinstance(view, DeferredTensor) for view in views_of_weights(model).values()):
        raise NotImplementedError("A view of a weight needs that weight's memory.")
    values: dict[int, torch.Tensor] = {}
    for owner in owners:
        for key, item in list(owner.items()):
            if isinstance(item, DeferredTensor) and not isinstance(item, nn.Parameter) and not item.requires_grad:
                owner[key] = values.setdefault(id(item), computed(item))


def _collation(task: Task, schema: Schema, steady: bool) -> Collation | None:
    return task.collation(replace(schema.collation(), steady=steady)) if isinstance(schema, SequenceSchema) else None


def _enter_training_mode(model: nn.Module) -> None:
    """Calls `model.train()`, as a script does after `from_pretrained`, but spares parts left in eval mode."""
    loaded: set[nn.Module] = set()
    for top in model.modules():
        is_whole = top is model or hasattr(top, "from_pretrained")
        if is_whole and not top.training and any(parameter.requires_grad for parameter in top.parameters()):
            loaded.update(top.modules())
    kept = [module for module in model.modules() if not module.training and module not in loaded]
    model.train()
    for module in kept:
        module.training = False


def _check_optimizer_settings(config: Config, task: Task, modules: TaskModules) -> None:
    """Refuses settings that name a phase or a parameter that does not exist, or that leave nothing to train."""
    phases = [phase.name for phase in task.phases()]
    if unknown := config.optimizer.phases.keys() - phases:
        name = min(unknown)
        raise config.mistake(f"optimizer.phases.{name}", f"is not a phase of this task. {suggestion(name, phases)}")
    names = (task.model.state_dict(keep_vars=True) | modules.held_state_dict()).keys()
    trainable = [name for name, parameter in modules.named_parameters() if parameter.requires_grad]
    trained = []
    for phase in phases:
        settings = config.optimizer.for_phase(phase)
        freeze = settings.freeze
        with locate_setting_errors(config, "optimizer."):
            if freeze:
                freeze.require_matches(names, "freeze")
            for name, group in settings.groups.items():
                group.require_matches(names, f"groups.{name}")
        if freeze and freeze.is_active(_FOREVER, _FOREVER):
            trained += [name for name in trainable if not freeze.selects(name)]
        else:
            trained += trainable
    if not trained:
        advice = "Narrow optimizer.freeze, or give it until_step." if config.optimizer.freeze else "Give it one."
        raise config.mistake("model", f"has no parameter that would train. {advice}")


def _construct(config: Config, section: str, expected: type, *leading: Any, offered: Mapping[str, Any]) -> Any:
    """Builds what a section of the config names, and checks its type."""
    settings: Choice = getattr(config, section)
    with locate_setting_errors(config, f"{section}."), user_code_errors(settings.kind):
        try:
            built = instantiate(settings, *leading, optional=offered)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            problem = "does not fit in this machine's memory. Make it narrower or shallower."
            raise config.mistake(section, problem) from None
    if not isinstance(built, expected):
        raise config.mistake(f"{section}.kind", f"must make a {expected.__name__}, not a {type(built).__name__}.")
    return built
