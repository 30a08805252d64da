"""Language models, text encoders and image classifiers from Hugging Face. No code from the hub is ever run."""

import contextlib
import copy
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.models import HuggingFaceSettings
from raytrain.config.section import SettingError
from raytrain.data.files.downloads import locate_model_file, name_and_revision, unreachable
from raytrain.data.images.schema import ImageSchema
from raytrain.data.prepared.schema import Schema
from raytrain.data.sequences.schema import TextsSchema
from raytrain.data.text.tokenizers.base import tokenizer_of
from raytrain.data.text.tokenizers.published import eos_token_ids
from raytrain.deferred import is_deferring
from raytrain.errors import InputError
from raytrain.extras import quiet_transformers
from raytrain.models.huggingface_config import Architecture, fetch_architecture, parse_config
from raytrain.stored_tensors import pretrained_tensors

UNTRAINED = "untrained"
"""Marks an architecture that comes without weights, and only spares the workers the trials."""


def huggingface_model(settings: HuggingFaceSettings, schema: Schema, architecture: Architecture | None) -> nn.Module:
    """Builds the model. With an `architecture` the weights come from a checkpoint, and nothing is downloaded."""
    if not isinstance(schema, ImageSchema) and not tokenizer_of(schema):
        raise SettingError(
            "kind", "can be huggingface only for text or labelled images. Wrap it in a model of your own."
        )
    untried = architecture is None
    architecture = dict(architecture or {})
    downloads = (architecture.pop(UNTRAINED, False) or untried) and settings.pretrained
    new_keys: set[str] = set()
    with quiet_transformers() as transformers, _explain_failure(settings):
        architecture = architecture or fetch_architecture(settings, schema, transformers)
        config = parse_config(architecture["config"], transformers)
        auto_class = _auto_class(settings.name, config, schema, transformers)
        if downloads:
            model, new_keys = _from_pretrained(auto_class, settings, config)
        elif "dtype" in architecture:
            model = _without_weights(auto_class, config, getattr(torch, architecture["dtype"]))
        else:
            model = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False)
    if downloads:
        architecture["parameters"] = {name: weight.requires_grad for name, weight in model.named_parameters()}
        if architecture.get("keeps_head") is False:
            new_keys |= _reset_head(model)  # A head for other classes is wrong even if their number is the same.
    else:
        _restore_parameters(model, architecture.get("parameters", {}))
    if untried and settings.lora:
        architecture["dtype"] = str(model.dtype).removeprefix("torch.")
        architecture["new_modules"] = _new_modules(model, new_keys, has_classes="keeps_head" in architecture)
    if isinstance(schema, ImageSchema):
        model = ImageClassifier(model, architecture["preprocessor"])
    else:
        model.end_tokens = eos_token_ids(architecture.get("generation") or architecture["config"])
        model.untried = untried
        if config.is_encoder_decoder and architecture.get("generation"):  # As loading the weights would have set it.
            model.generation_config = transformers.GenerationConfig.from_dict(dict(architecture["generation"]))
    prefix = "network." if isinstance(model, ImageClassifier) else ""
    model.architecture = architecture
    model.pretrained = settings.pretrained
    model.new_modules = [prefix + name for name in architecture.get("new_modules", ())]
    if downloads:
        left_new = f" Left new: {', '.join(prefix + key for key in sorted(new_keys)[:8])}." if new_keys else ""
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
        normalised = (images - self.mean) / self.deviation
        logits: Tensor = self.network(normalised.to(self.network.dtype), **self._options).logits
        return logits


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


def _auto_class(name: str, config: Any, schema: Schema, transformers: Any) -> Any:
    """Chooses the AutoModel class that the data needs, and refuses a model that does not suit the data."""
    is_unsuitable = False
    if isinstance(schema, ImageSchema):
        auto_class = transformers.AutoModelForImageClassification
        needed = "an image classifier"
    elif isinstance(schema, TextsSchema) and schema.answers == "texts":
        auto_class = transformers.AutoModelForSeq2SeqLM
        needed = "an encoder-decoder, such as T5"
    elif isinstance(schema, TextsSchema):
        auto_class = transformers.AutoModelForSequenceClassification
        needed = "a model that classifies text"
    else:
        auto_class = transformers.AutoModelForCausalLM
        needed = "a causal language model"
        # BERT has a causal class too, whose pretrained weights would read the very tokens that they are to predict.
        is_causal = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
        is_unsuitable = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_causal
    if is_unsuitable or type(config) not in auto_class._model_mapping:
        raise SettingError("name", f"is {name}, a {config.model_type} model, and this data needs {needed}. Name one.")
    tokenizer = tokenizer_of(schema)
    if tokenizer and len(tokenizer.vocabulary) > config.get_text_config().vocab_size:
        raise SettingError("name", f"is {name}, which has fewer tokens than data.tokenizer. Use its own.")
    return auto_class


def _from_pretrained(auto_class: Any, settings: HuggingFaceSettings, config: Any) -> tuple[Any, set[str]]:
    """Loads the pretrained network, and names the tensors for which it had no weights that fit."""
    repository, revision = name_and_revision(settings.name)
    options = {
        "dtype": "auto" if settings.lora else torch.float32,
        "ignore_mismatched_sizes": True,
        "output_loading_info": True,
        "use_kernels": False,  # On a GPU it would run code from the hub, which a resumed run would not.
    }
    # For a model with only .bin weights, transformers would have the hub open a pull request that converts them.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "true")
    try:
        if is_deferring() and (weights := pretrained_tensors(partial(locate_model_file, settings.name))):
            with torch.device("meta"):  # Only to learn the class, and the part of the config that it takes.
                empty = auto_class.from_config(copy.deepcopy(config), trust_remote_code=False)
            config = config if type(empty.config) is type(config) else config.get_text_config()
            network, report = type(empty).from_pretrained(None, config=config, state_dict=weights, **options)
        else:
            source = {"revision": revision, "trust_remote_code": False}
            network, report = auto_class.from_pretrained(repository, config=config, **source, **options)
    except InputError as error:
        raise SettingError("name", f"cannot be loaded. {error}") from None
    except Exception as error:  # The hub's errors and safetensors' share no base class.
        raise SettingError("name", f"cannot be loaded. {unreachable(settings.name, error)}") from None
    return network, {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}


def _without_weights(auto_class: Any, config: Any, dtype: torch.dtype) -> Any:
    """Builds a base that is about to be loaded. Drawing random weights for it would take longer than that."""
    from transformers.initialization import no_init_weights

    with no_init_weights():
        network = auto_class.from_config(config, dtype=dtype, trust_remote_code=False)
    network.tie_weights()
    return network


def _new_modules(network: Any, new_keys: set[str], has_classes: bool) -> list[str]:
    """Names the modules that an adapter would not do for: those without weights, and a classifier's head."""
    names = {key.rpartition(".")[0] for key in new_keys & dict(network.named_parameters()).keys()}
    if has_classes and network.base_model is not network:
        heads = [(name, child) for name, child in network.named_children() if child is not network.base_model]
        head_names = [name for name, child in heads if list(child.parameters())]
        names = {name for name in names if name.partition(".")[0] not in head_names} | set(head_names)
    return sorted(names - {""})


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
