"""Fetches a Hugging Face model's configs, and adapts them to the settings and the data."""

import contextlib
import json
from typing import Any

from huggingface_hub.errors import StrictDataclassError

from raytrain.config.models import HuggingFaceSettings
from raytrain.config.section import SettingError, suggestion
from raytrain.data.files.downloads import json_file
from raytrain.data.images.schema import ImageSchema
from raytrain.data.prepared.schema import Schema
from raytrain.data.sequences.schema import TextsSchema
from raytrain.data.text.tokenizers.base import Tokenizer, tokenizer_of
from raytrain.data.text.tokenizers.published import auto_tokenizer, config_of
from raytrain.data.text.tokenizers.subword import SubwordTokenizer
from raytrain.errors import InputError

Architecture = dict[str, Any]
"""The configs that rebuild a model without the hub. Every checkpoint holds them."""


def fetch_architecture(settings: HuggingFaceSettings, schema: Schema, transformers: Any) -> Architecture:
    """Fetches the model's configs, and adapts them to `model.args` and to the data's vocabulary or classes."""
    values = json_file(settings.name, "config.json")
    if values.get("model_type") not in transformers.CONFIG_MAPPING:
        problem = "is not a model that transformers has the code for" if values else "has no config.json"
        raise SettingError(
            "name", f"is {settings.name}, which {problem}. Name another, or wrap it in a model of your own."
        )
    config = parse_config(values, transformers)
    _change(config, settings.args, "args", transformers)
    others: dict[str, Any] = {}
    if tokenizer := tokenizer_of(schema):
        if not settings.pretrained:
            _fit_vocabulary(config, tokenizer)
        others["generation"] = {}
        # Training needs none of it. If the hub cannot give it now, an export asks again.
        with contextlib.suppress(InputError, SettingError):
            others = text_configs(settings, schema)
    if isinstance(schema, ImageSchema):
        others["preprocessor"] = _preprocessor(settings, schema, config)
        others["keeps_head"] = _set_classes(config, schema.classes)
    elif isinstance(schema, TextsSchema) and schema.answers != "texts":
        others["keeps_head"] = _fit_head(config, schema)
    return {"config": json.loads(config.to_json_string(use_diff=False)), **others}


def text_configs(settings: HuggingFaceSettings, schema: Schema) -> dict[str, Any]:
    """Fetches the generation config of pretrained weights, and the tokenizer's config unless the schema has that."""
    configs = {"generation": json_file(settings.name, "generation_config.json") if settings.pretrained else {}}
    if isinstance(schema, Tokenizer):
        configs["tokenizer"] = tokenizer_config(settings.name, schema)
    return configs


def tokenizer_config(model: str, schema: Tokenizer) -> dict[str, Any]:
    """Fetches a tokenizer's chat template and special tokens, or nothing if the run has another vocabulary."""
    if not isinstance(schema, SubwordTokenizer):
        return {}
    if json_file(model, "tokenizer.json").get("model", {}).get("vocab") != schema.definition["model"]["vocab"]:
        return {}
    return config_of(auto_tokenizer(model), set(schema.vocabulary))


def parse_config(values: dict[str, Any], transformers: Any) -> Any:
    decoded = json.loads(json.dumps(values), object_hook=_decode_object)
    return transformers.CONFIG_MAPPING[values["model_type"]].from_dict(decoded)


def _decode_object(values: dict[str, Any]) -> dict[str, Any] | float:
    """Restores a float that JSON lacks, and drops the keys by which a config can name code on the hub."""
    if values.keys() == {"__float__"}:  # This is how transformers writes an infinity or a NaN.
        return float(values["__float__"])
    return {key: value for key, value in values.items() if key != "auto_map" and "implementation" not in key}


def _change(config: Any, changes: dict[str, Any], prefix: str, transformers: Any) -> None:
    """Applies `model.args`. A key may be the text config's, and a mapping changes only those keys of a sub-config."""
    for key, value in changes.items():
        owners = [part for part in (config, config.get_text_config()) if hasattr(part, key)]
        if not owners:
            known = {**config.get_text_config().to_dict(), **config.to_dict()}
            raise SettingError(f"{prefix}.{key}", f"is not in this model's config. {suggestion(key, known)}")
        present = getattr(owners[0], key)
        if isinstance(present, transformers.PreTrainedConfig) and isinstance(value, dict):
            _change(present, value, f"{prefix}.{key}", transformers)
        else:
            setattr(owners[0], key, value)


def _fit_vocabulary(config: Any, schema: Tokenizer) -> None:
    """Gives a model that starts afresh the data's tokens."""
    size = len(schema.vocabulary)
    for part in (config, config.get_text_config()):
        for key in ("vocab_size", "decoder_vocab_size", "unpadded_vocab_size"):
            if getattr(part, key, None):
                setattr(part, key, size)
        part.bos_token_id = schema.end
        part.eos_token_id = schema.end
        if (getattr(part, "pad_token_id", None) or 0) >= size:
            try:
                part.pad_token_id = None
            except StrictDataclassError:
                part.pad_token_id = schema.end


def _set_classes(config: Any, classes: list[str]) -> bool:
    """Gives the config these classes, and returns whether it had them already."""
    had_them = [config.id2label[index] for index in range(config.num_labels)] == classes
    config.id2label = dict(enumerate(classes))
    config.label2id = {name: index for index, name in enumerate(classes)}
    return had_them


def _fit_head(config: Any, schema: TextsSchema) -> bool:
    """Sets up a head for the texts' classes or numbers, and returns whether the model's own suits them."""
    for part in (config, config.get_text_config()):
        part.pad_token_id = schema.pad  # A decoder finds the end of a text by it.
    if schema.answers == "numbers":
        suits = bool(config.num_labels == 1)
        _set_classes(config, [schema.answer_column])
        config.problem_type = "regression"
        return suits
    config.problem_type = "multi_label_classification" if schema.multi_label else "single_label_classification"
    return _set_classes(config, schema.classes)


def _preprocessor(settings: HuggingFaceSettings, schema: ImageSchema, config: Any) -> dict[str, Any]:
    """Finds the size, mean and standard deviation of the images that the network expects."""
    published = json_file(settings.name, "preprocessor_config.json")
    crop_size = published.get("crop_size") if published.get("do_center_crop") else None
    data_size = {"height": schema.shape.height, "width": schema.shape.width}
    size = settings.size or crop_size or published.get("size") or getattr(config, "image_size", None) or data_size
    side = size if isinstance(size, int) else size.get("shortest_edge")
    channels = getattr(config, "num_channels", 3)
    if schema.shape.channels not in (1, channels):
        raise SettingError(
            "name", f"is {settings.name}, which takes {channels} channels. Set data.channels={channels}."
        )
    normalises = published.get("do_normalize", True) and "image_mean" in published
    mean = published["image_mean"] if normalises else 0.0
    std = published["image_std"] if normalises else 1.0
    return {
        "size": {"height": side, "width": side} if side else size,
        "image_mean": mean if isinstance(mean, list) else [mean] * channels,
        "image_std": std if isinstance(std, list) else [std] * channels,
    }
