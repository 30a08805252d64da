"""Image classifiers from timm, by name."""

import difflib
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.data import DataSettings
from raytrain.config.models import TimmSettings
from raytrain.config.section import SettingError, suggestion
from raytrain.data.images.schema import ImageSchema
from raytrain.data.prepared.schema import Schema
from raytrain.errors import InputError

Architecture = dict[str, Any]
"""What rebuilds a model and its preprocessing without a download. Every checkpoint holds it."""

# These arguments of `create_model` only say where the first weights come from.
_SOURCE_ARGUMENTS = ("pretrained", "checkpoint_path", "cache_dir", "pretrained_cfg", "pretrained_cfg_overlay")


def timm_model(
    settings: TimmSettings, schema: Schema, data: DataSettings, architecture: Architecture | None
) -> nn.Module:
    """Builds the model. With an `architecture` the weights come from a checkpoint, and nothing is downloaded."""
    if not isinstance(schema, ImageSchema):
        raise SettingError("kind", "can be timm only for labelled images. Wrap it in a model of your own.")
    timm = _import_timm()
    if architecture is None:
        return _first_built(timm, settings, schema, is_dataset=data.is_preprocessed_by_user)
    args = {key: value for key, value in architecture["args"].items() if key not in _SOURCE_ARGUMENTS}
    network = timm.create_model(architecture["name"], pretrained_cfg=architecture["cfg"], **args)
    for norm, epsilon in zip(_batch_norms(network), architecture["epsilons"], strict=True):
        norm.eps = epsilon
    return TimmClassifier(network, architecture)


class TimmClassifier(nn.Module):
    """Wraps a network, and resizes and normalises images from 0 to 1 as its `architecture` says."""

    mean: Tensor
    deviation: Tensor
    load_report: str

    def __init__(self, network: nn.Module, architecture: Architecture) -> None:
        super().__init__()
        self.network = network
        self.architecture = architecture
        head: Any = network.get_classifier()  # type: ignore[operator]
        heads = head if isinstance(head, tuple) else (head,)
        self.new_modules = [name for name, module in self.named_modules() if module in heads]
        self.size = tuple(architecture["size"] or ())
        self.interpolation = "bicubic" if architecture["cfg"].get("interpolation") == "bicubic" else "bilinear"
        self.register_buffer("mean", torch.tensor(architecture["mean"]).view(-1, 1, 1), persistent=False)
        self.register_buffer("deviation", torch.tensor(architecture["std"]).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Maps images (batch, channels, height, width) to logits (batch, classes)."""
        if self.size and images.shape[2:] != self.size:
            shrinks = images.shape[2] > self.size[0] or images.shape[3] > self.size[1]
            images = F.interpolate(images, self.size, mode=self.interpolation, antialias=shrinks)
        logits: Tensor = self.network((images - self.mean) / self.deviation)
        return logits


def _import_timm() -> Any:
    try:
        import timm
    except (ImportError, RuntimeError, AttributeError) as error:  # A torchvision for another torch raises the last two.
        if isinstance(error, ModuleNotFoundError) and error.name == "timm":
            raise InputError("model.kind=timm needs the timm package. Run: pip install timm") from None
        raise InputError(
            f"timm cannot be imported: {error}. It needs the torchvision that was built for this torch. "
            "Run: pip install timm torch torchvision"
        ) from None
    return timm


def _first_built(timm: Any, settings: TimmSettings, schema: ImageSchema, is_dataset: bool) -> TimmClassifier:
    """Builds a new run's model. A Dataset does its own resizing and normalising, as it would in a plain script."""
    name, cfg, saved_args, has_weights = _published(timm, settings)
    if settings.pretrained and not has_weights:
        raise SettingError("pretrained", f"is true, and timm has no weights for {settings.name}. Remove it.")
    pretrained = has_weights and settings.pretrained is not False
    size = [settings.size] * 2 if settings.size else list(schema.shape[:2] if is_dataset else cfg["input_size"][1:])
    is_fixed = cfg.get("fixed_input_size", False)
    channels = schema.shape.channels
    args = {**settings.args, "num_classes": len(schema.classes), "in_chans": channels}
    if is_fixed and size != list(cfg["input_size"][1:]):
        args["img_size"] = size[0] if size[0] == size[1] else size
    network = _created(timm, settings, pretrained, args)
    if pretrained and len(schema.classes) == cfg.get("num_classes"):
        _reset_head(network, cfg)  # A head for other classes is wrong even if their number is the same.
    architecture = {
        "name": name,
        "cfg": cfg,
        "args": saved_args | args,
        # A few of timm's models change these for pretrained weights, and a rebuilt one loads none.
        "epsilons": [norm.eps for norm in _batch_norms(network)],
        "size": size if settings.size or is_fixed or not is_dataset else None,
        "mean": [0.0] if is_dataset else _for_channels(cfg["mean"], channels),
        "std": [1.0] if is_dataset else _for_channels(cfg["std"], channels),
    }
    model = TimmClassifier(network, architecture)
    head = f"a new head for {len(schema.classes):,} classes"
    model.load_report = f"Loaded {settings.name}, with {head}." if pretrained else f"{settings.name} starts untrained."
    if pretrained and is_dataset:
        model.load_report += f" Your Dataset must normalise with the mean {cfg['mean']} and the std {cfg['std']}."
    return model


def _published(timm: Any, settings: TimmSettings) -> tuple[str, dict[str, Any], dict[str, Any], bool]:
    """Returns the architecture's name, its config and its saved arguments, and whether it has weights."""
    try:
        source, name = timm.models.parse_model_name(settings.name)
        if source:
            hub = timm.models._hub
            load = hub.load_model_config_from_hf if source == "hf-hub" else hub.load_model_config_from_path
            values, name, saved_args = load(name)
            return name, timm.models.PretrainedCfg(**values).to_dict(remove_source=True), saved_args, True
    except Exception as error:  # The hub's errors, the disk's and JSON's share no base class.
        raise _unloadable(settings, error) from None
    architecture, tag = timm.models.split_model_name_tag(name)
    if not timm.is_model(architecture):
        close = difflib.get_close_matches(architecture.lower(), timm.list_models(), 1)
        advice = f"Did you mean {close[0]}?" if close else "timm.list_models() lists those that it has."
        raise SettingError("name", f"is {name}, which timm does not have. {advice}")
    try:
        cfg = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        tags = timm.list_models(f"{architecture}.*", include_tags=True)
        raise SettingError("name", f"is {name}, and timm has no tag {tag!r} for it. {suggestion(name, tags)}") from None
    overlay = settings.args.get("pretrained_cfg_overlay") or {}
    cfg = timm.models.PretrainedCfg(**{**cfg.to_dict(), **overlay})
    return architecture, cfg.to_dict(remove_source=True), {}, bool(cfg.has_weights)


def _created(timm: Any, settings: TimmSettings, pretrained: bool, args: dict[str, Any]) -> Any:
    try:
        return timm.create_model(settings.name, pretrained=pretrained, **args)
    except TypeError as error:
        raise SettingError("args", f"do not fit {settings.name}: {error}. Correct them.") from None
    except Exception as error:  # The hub's errors and safetensors' share no base class.
        raise _unloadable(settings, error) from None


def _unloadable(settings: TimmSettings, error: Exception) -> SettingError:
    reason = str(error).strip().partition("\n")[0].rstrip(".")
    return SettingError(
        "name",
        f"is {settings.name}, which timm cannot load: {reason}. Check the name, model.args and the network. "
        "With model.pretrained=false no weights are needed.",
    )


def _batch_norms(network: nn.Module) -> list[nn.BatchNorm2d]:
    return [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]


def _for_channels(values: Sequence[float], channels: int) -> list[float]:
    return list(values) if len(values) == channels else [statistics.fmean(values)]


def _reset_head(network: nn.Module, cfg: dict[str, Any]) -> None:
    names = cfg.get("classifier") or []
    for name in [names] if isinstance(names, str) else names:
        for layer in network.get_submodule(name).modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.reset_parameters()
