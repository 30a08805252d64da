"""Causal language models and image classifiers from Hugging Face. No code from the hub is ever run."""

import contextlib
import json
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.models import HuggingFaceSettings
from raytrain.config.section import SettingError, suggestion
from raytrain.data.files.downloads import json_file, name_and_revision, unreachable
from raytrain.data.images.schema import ImageSchema
from raytrain.data.prepared.schema import Schema
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.errors import InputError
from raytrain.models.text_conventions import end_tokens, text_conventions
from raytrain.models.transformers_import import quiet_transformers

Architecture = dict[str, Any]
"""What rebuilds a model without the hub. Each checkpoint has it."""


def huggingface_model(settings: HuggingFaceSettings, schema: Schema, architecture: Architecture | None) -> nn.Module:
    """With an `architecture` the weights come from a checkpoint, and nothing is downloaded."""
    if not isinstance(schema, Tokenizer | ImageSchema):
        raise SettingError(
            "kind", "can be huggingface only for text or labelled images. Wrap it in a model of your own."
        )
    with quiet_transformers() as transformers:
        pretrained = settings.pretrained and architecture is None
        architecture = architecture or _architecture(settings, schema, transformers)
        network, new = _network(settings, schema, architecture, pretrained, transformers)
    model: Any = ImageClassifier(network, architecture["preprocessor"]) if isinstance(schema, ImageSchema) else network
    model.architecture = architecture
    model.pretrained = settings.pretrained
    if isinstance(schema, Tokenizer):
        model.end_tokens = end_tokens(architecture.get("generation") or architecture["config"])
    if pretrained:
        prefix = "network." * (model is not network)
        model.origin = (
            f"Loaded {settings.name}{'. Left new: ' * bool(new)}{', '.join(prefix + name for name in new[:8])}."
        )
    return model.train()  # type: ignore[no-any-return]


class ImageClassifier(nn.Module):
    """Takes images from 0 to 1, of any size, and scales and normalises them as its network expects."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, network: Any, preprocessor: dict[str, Any]) -> None:
        super().__init__()
        self.network, self.size = network, (preprocessor["size"]["height"], preprocessor["size"]["width"])
        self.register_buffer("mean", torch.tensor(preprocessor["image_mean"]).view(-1, 1, 1), persistent=False)
        self.register_buffer("deviation", torch.tensor(preprocessor["image_std"]).view(-1, 1, 1), persistent=False)
        own = getattr(network.config, "image_size", None)
        is_resized = own not in (None, self.size[0]) and network.config.model_type in ("vit", "deit", "beit", "swin")
        self._options = {"interpolate_pos_encoding": True} if is_resized else {}

    def forward(self, images: Tensor) -> Tensor:
        """Logits (rows, classes) for images (rows, channels, height, width)."""
        if images.shape[2:] != self.size:
            shrinks = images.shape[2] > self.size[0] or images.shape[3] > self.size[1]
            images = F.interpolate(images, self.size, mode="bilinear", antialias=shrinks)
        logits: Tensor = self.network((images - self.mean) / self.deviation, **self._options).logits
        return logits


def _architecture(settings: HuggingFaceSettings, schema: Tokenizer | ImageSchema, transformers: Any) -> Architecture:
    values = json_file(settings.name, "config.json")
    if values.get("model_type") not in transformers.CONFIG_MAPPING:
        problem = "is not a model that transformers has the code for" if values else "has no config.json"
        raise SettingError(
            "name", f"is {settings.name}, which {problem}. Name another, or wrap it in a model of your own."
        )
    config = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(_without_code(values))
    for key, value in settings.args.items():
        if not hasattr(config, key):
            raise SettingError(f"args.{key}", f"is not in this model's config. {suggestion(key, config.to_dict())}")
        setattr(config, key, value)
    if isinstance(schema, Tokenizer):
        if not settings.pretrained:
            config.vocab_size, config.bos_token_id, config.eos_token_id = len(schema.vocabulary), schema.end, schema.end
        architecture = {"config": json.loads(config.to_json_string(use_diff=False))}
        # Training needs none of it. If the hub cannot give it now, an export asks again.
        with contextlib.suppress(InputError, SettingError):
            architecture |= text_conventions(settings, schema)
        return architecture
    same_classes = [config.id2label[index] for index in range(config.num_labels)] == schema.classes
    config.id2label, config.label2id = (
        dict(enumerate(schema.classes)),
        {name: index for index, name in enumerate(schema.classes)},
    )
    described = json.loads(config.to_json_string(use_diff=False))
    return {"config": described, "preprocessor": _preprocessor(settings, schema, config), "keeps_head": same_classes}


def _preprocessor(settings: HuggingFaceSettings, schema: ImageSchema, config: Any) -> dict[str, Any]:
    own = json_file(settings.name, "preprocessor_config.json")
    size = (
        (own.get("crop_size") if own.get("do_center_crop") else None)
        or own.get("size")
        or getattr(config, "image_size", None)
    )
    size = settings.size or size or {"height": schema.shape.height, "width": schema.shape.width}
    side = size if isinstance(size, int) else size.get("shortest_edge")
    channels = getattr(config, "num_channels", 3)
    if schema.shape.channels not in (1, channels):
        raise SettingError(
            "name", f"is {settings.name}, which takes {channels} channels. Set data.channels={channels}."
        )
    normalises = own.get("do_normalize", True) and "image_mean" in own
    mean, deviation = (own["image_mean"], own["image_std"]) if normalises else (0.0, 1.0)
    return {
        "size": {"height": side, "width": side} if side else size,
        "image_mean": mean if isinstance(mean, list) else [mean] * channels,
        "image_std": deviation if isinstance(deviation, list) else [deviation] * channels,
    }


def _network(
    settings: HuggingFaceSettings,
    schema: Tokenizer | ImageSchema,
    architecture: Architecture,
    pretrained: bool,
    transformers: Any,
) -> tuple[Any, list[str]]:
    """Also names the tensors that are not pretrained."""
    config = transformers.CONFIG_MAPPING[architecture["config"]["model_type"]].from_dict(
        _without_code(architecture["config"])
    )
    is_text = isinstance(schema, Tokenizer)
    kind = transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageClassification
    # BERT has a causal class too, whose pretrained weights would read the very tokens that they are to predict.
    if type(config) not in kind._model_mapping or (
        is_text
        and type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        and not getattr(config, "is_decoder", False)
    ):
        wanted = "a causal language model" if is_text else "an image classifier"
        problem = f"is {settings.name}, a {config.model_type} model, and this data needs {wanted}"
        raise SettingError("name", f"{problem}. Name one.")
    if isinstance(schema, Tokenizer) and len(schema.vocabulary) > config.get_text_config().vocab_size:
        raise SettingError("name", f"is {settings.name}, which has fewer tokens than data.tokenizer. Use its own.")
    if not pretrained:
        return kind.from_config(config, dtype=torch.float32, trust_remote_code=False), []
    name, revision = name_and_revision(settings.name)
    try:
        network, report = kind.from_pretrained(
            name,
            config=config,
            revision=revision,
            dtype=torch.float32,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except Exception as error:  # The hub's errors and safetensors' share no base class.
        raise SettingError("name", f"cannot be loaded. {unreachable(settings.name, error)}") from None
    new = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if not is_text and not architecture["keeps_head"]:
        # A head for other classes is wrong even if their number is the same.
        head, layer = [item for item in network.named_modules() if isinstance(item[1], nn.Linear)][-1]
        for key, parameter in layer.named_parameters():
            nn.init.normal_(parameter, std=0.01 if parameter.ndim > 1 else 0.0)
            new.add(f"{head}.{key}")
    return network, sorted(new)


def _without_code(config: dict[str, Any]) -> dict[str, Any]:
    """A config can name classes and kernels on the hub."""
    kept = {key: value for key, value in config.items() if key != "auto_map" and "implementation" not in key}
    return {key: _without_code(value) if isinstance(value, dict) else value for key, value in kept.items()}
