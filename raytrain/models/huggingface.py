"""Causal language models and image classifiers from Hugging Face. No code from the hub is ever run."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.models import HuggingFaceSettings
from raytrain.config.section import SettingError, suggestion
from raytrain.data.files.downloads import json_file, model_file, name_and_revision, unreachable
from raytrain.data.images.schema import ImageSchema
from raytrain.data.prepared.schema import Schema
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.data.text.tokenizers.subword import SubwordTokenizer
from raytrain.errors import InputError

Architecture = dict[str, Any]
"""The configs that rebuild a model without the hub. Every checkpoint holds them."""

_REQUIREMENT = "transformers>=5.24"
_TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


def huggingface_model(settings: HuggingFaceSettings, schema: Schema, architecture: Architecture | None) -> nn.Module:
    """Builds the model. With an `architecture` the weights come from a checkpoint, and nothing is downloaded."""
    if not isinstance(schema, Tokenizer | ImageSchema):
        raise SettingError(
            "kind", "can be huggingface only for text or labelled images. Wrap it in a model of your own."
        )
    untried = architecture is None
    downloads = settings.pretrained and untried
    with quiet_transformers() as transformers, _explain_failure(settings):
        architecture = architecture or _architecture(settings, schema, transformers)
        config = _config(architecture["config"], transformers)
        auto_class = _auto_class(settings.name, config, schema, transformers)
        new_keys: set[str] = set()
        if downloads:
            model, new_keys = _from_pretrained(auto_class, settings.name, config)
        else:
            model = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False)
    if downloads:
        architecture["parameters"] = {name: weight.requires_grad for name, weight in model.named_parameters()}
    else:
        _restore_parameters(model, architecture.get("parameters", {}))
    if isinstance(schema, Tokenizer):
        model.end_tokens = eos_token_ids(architecture.get("generation") or architecture["config"])
        model.untried = untried
    else:
        if downloads and not architecture["keeps_head"]:
            new_keys |= _reset_head(model)  # A head for other classes is wrong even if their number is the same.
        model = ImageClassifier(model, architecture["preprocessor"])
        new_keys = {f"network.{key}" for key in new_keys}
    model.architecture = architecture
    model.pretrained = settings.pretrained
    if downloads:
        left_new = f" Left new: {', '.join(sorted(new_keys)[:8])}." if new_keys else ""
        model.load_report = f"Loaded {settings.name}.{left_new}"
    return model.train()  # type: ignore[no-any-return]


class ImageClassifier(nn.Module):
    """Wraps a network, and resizes and normalises images from 0 to 1, of any size, as that network expects."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, network: Any, preprocessor: dict[str, Any]) -> None:
        super().__init__()
        self.network = network
        self.size = (preprocessor["size"]["height"], preprocessor["size"]["width"])
        self.register_buffer("mean", torch.tensor(preprocessor["image_mean"]).view(-1, 1, 1), persistent=False)
        self.register_buffer("deviation", torch.tensor(preprocessor["image_std"]).view(-1, 1, 1), persistent=False)
        is_resized = getattr(network.config, "image_size", None) not in (None, self.size[0])
        self._options = {}
        if is_resized and network.config.model_type in ("vit", "deit", "beit", "swin"):
            self._options["interpolate_pos_encoding"] = True

    def forward(self, images: Tensor) -> Tensor:
        """Maps images (batch, channels, height, width) to logits (batch, classes)."""
        if images.shape[2:] != self.size:
            shrinks = images.shape[2] > self.size[0] or images.shape[3] > self.size[1]
            images = F.interpolate(images, self.size, mode="bilinear", antialias=shrinks)
        logits: Tensor = self.network((images - self.mean) / self.deviation, **self._options).logits
        return logits


@contextlib.contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Imports transformers, which is optional, and silences its warnings and progress bars inside the block."""
    try:
        import transformers

        transformers.utils.versions.require_version(_REQUIREMENT)
    except ImportError:
        raise InputError(
            f"Hugging Face's models need a recent transformers package. Run: pip install '{_REQUIREMENT}'"
        ) from None
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def eos_token_ids(generation: dict[str, Any]) -> list[int]:
    """Lists a generation config's end tokens. A chat model may have several, one of which ends its turn."""
    ids = generation.get("eos_token_id")
    return [ids] if isinstance(ids, int) else list(ids or ())


def text_configs(settings: HuggingFaceSettings, schema: Tokenizer) -> dict[str, Any]:
    """Fetches the tokenizer's config and, for pretrained weights, the generation config that belongs to them."""
    generation = json_file(settings.name, "generation_config.json") if settings.pretrained else {}
    return {"generation": generation, "tokenizer": tokenizer_config(settings.name, schema)}


def tokenizer_config(model: str, schema: Tokenizer) -> dict[str, Any]:
    """Fetches a tokenizer's chat template and special tokens, or nothing if the run has another vocabulary."""
    if not isinstance(schema, SubwordTokenizer):
        return {}
    if json_file(model, "tokenizer.json").get("model", {}).get("vocab") != schema.definition["model"]["vocab"]:
        return {}
    for file in _TOKENIZER_FILES:  # transformers would take a hub that is down for one without the file.
        model_file(model, file)
    name, revision = name_and_revision(model)
    with quiet_transformers() as transformers:
        try:
            # Some special tokens are in no file: they are defaults of the tokenizer's class.
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        except Exception as error:  # The hub's errors and the tokenizers' share no base class.
            raise unreachable(model, error, "its tokenizer") from None
    known = set(schema.vocabulary)
    config: dict[str, Any] = {
        role: token for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str) and token in known
    }
    config["additional_special_tokens"] = [
        token for token in map(str, tokenizer.extra_special_tokens) if token in known
    ]
    for key in ("chat_template", "model_max_length", "padding_side", "truncation_side"):
        config[key] = getattr(tokenizer, key)
    return config


@contextlib.contextmanager
def _explain_failure(settings: HuggingFaceSettings) -> Iterator[None]:
    """Reports a config that transformers cannot build as a mistake in the settings."""
    try:
        yield
    except (SettingError, InputError, RuntimeError, MemoryError):  # torch reports too little memory as a RuntimeError.
        raise
    except Exception as error:
        reason = " ".join(str(error).split()).rstrip(".")
        advice = "Correct model.args." if settings.args else "Name another."
        raise SettingError("name", f"is {settings.name}, which transformers cannot build: {reason}. {advice}") from None


def _architecture(settings: HuggingFaceSettings, schema: Tokenizer | ImageSchema, transformers: Any) -> Architecture:
    """Fetches the model's configs, and adapts them to `model.args` and to the data's vocabulary or classes."""
    values = json_file(settings.name, "config.json")
    if values.get("model_type") not in transformers.CONFIG_MAPPING:
        problem = "is not a model that transformers has the code for" if values else "has no config.json"
        raise SettingError(
            "name", f"is {settings.name}, which {problem}. Name another, or wrap it in a model of your own."
        )
    config = _config(values, transformers)
    _change(config, settings.args, "args", transformers)
    others = {}
    if isinstance(schema, Tokenizer):
        if not settings.pretrained:
            _fit_vocabulary(config, schema)
        # Training needs none of it. If the hub cannot give it now, an export asks again.
        with contextlib.suppress(InputError, SettingError):
            others = text_configs(settings, schema)
    else:
        same_classes = [config.id2label[index] for index in range(config.num_labels)] == schema.classes
        config.id2label = dict(enumerate(schema.classes))
        config.label2id = {name: index for index, name in enumerate(schema.classes)}
        others = {"preprocessor": _preprocessor(settings, schema, config), "keeps_head": same_classes}
    return {"config": json.loads(config.to_json_string(use_diff=False)), **others}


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


def _config(values: dict[str, Any], transformers: Any) -> Any:
    decoded = json.loads(json.dumps(values), object_hook=_decode_object)
    return transformers.CONFIG_MAPPING[values["model_type"]].from_dict(decoded)


def _decode_object(values: dict[str, Any]) -> dict[str, Any] | float:
    """Restores a float that JSON lacks, and drops the keys by which a config can name code on the hub."""
    if values.keys() == {"__float__"}:  # This is how transformers writes an infinity or a NaN.
        return float(values["__float__"])
    return {key: value for key, value in values.items() if key != "auto_map" and "implementation" not in key}


def _auto_class(name: str, config: Any, schema: Tokenizer | ImageSchema, transformers: Any) -> Any:
    """Chooses the AutoModel class that the data needs, and refuses a model that does not suit the data."""
    is_text = isinstance(schema, Tokenizer)
    auto_class = transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageClassification
    # BERT has a causal class too, whose pretrained weights would read the very tokens that they are to predict.
    is_causal = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_causal
    if type(config) not in auto_class._model_mapping or (is_text and is_masked):
        needed = "a causal language model" if is_text else "an image classifier"
        raise SettingError("name", f"is {name}, a {config.model_type} model, and this data needs {needed}. Name one.")
    if isinstance(schema, Tokenizer) and len(schema.vocabulary) > config.get_text_config().vocab_size:
        raise SettingError("name", f"is {name}, which has fewer tokens than data.tokenizer. Use its own.")
    return auto_class


def _from_pretrained(auto_class: Any, name: str, config: Any) -> tuple[Any, set[str]]:
    """Loads the pretrained network, and names the tensors for which it had no weights that fit."""
    repository, revision = name_and_revision(name)
    try:
        network, report = auto_class.from_pretrained(
            repository,
            config=config,
            revision=revision,
            dtype=torch.float32,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except Exception as error:  # The hub's errors and safetensors' share no base class.
        raise SettingError("name", f"cannot be loaded. {unreachable(name, error)}") from None
    return network, {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}


def _restore_parameters(network: nn.Module, trainable: dict[str, bool]) -> None:
    """Unties and unfreezes what loading the pretrained weights did, which building from the config does not."""
    built = dict(network.named_parameters())
    for name, parameter in list(network.named_parameters(remove_duplicate=False)):
        if name in built:
            parameter.requires_grad_(trainable.get(name, parameter.requires_grad))
        elif name in trainable:
            owner, _, attribute = name.rpartition(".")
            setattr(network.get_submodule(owner), attribute, nn.Parameter(parameter.detach().clone(), trainable[name]))


def _reset_head(network: nn.Module) -> set[str]:
    """Initialises the last linear layer again, and names its tensors."""
    name = [name for name, layer in network.named_modules() if isinstance(layer, nn.Linear)][-1]
    parameters = dict(network.get_submodule(name).named_parameters(prefix=name))
    for parameter in parameters.values():
        nn.init.normal_(parameter, std=0.01 if parameter.ndim > 1 else 0.0)
    return set(parameters)
