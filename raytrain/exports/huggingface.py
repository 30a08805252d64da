"""Writes a folder that Hugging Face's `from_pretrained` opens: the weights, the configs and the tokenizer."""

import json
import sys
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers
from torch import nn

from raytrain.config.data import FITTED_TOKENIZERS, TokenSettings
from raytrain.config.models import HuggingFaceSettings, LlamaSettings, TransformerSettings
from raytrain.config.section import SettingError
from raytrain.data.images.schema import ImageSchema
from raytrain.data.sequences.schema import SequenceSchema, TextsSchema
from raytrain.data.text.tokenizers.base import Tokenizer, tokenizer_of
from raytrain.data.text.tokenizers.byte import ByteTokenizer
from raytrain.data.text.tokenizers.counted import WordTokenizer
from raytrain.data.text.tokenizers.published import eos_token_ids
from raytrain.data.text.tokenizers.subword import SubwordTokenizer
from raytrain.deferred import computed
from raytrain.engine.checkpoint.trained import Trained
from raytrain.engine.checkpoint.weights import write_safetensors
from raytrain.engine.progress import architecture_in
from raytrain.errors import InputError
from raytrain.exports.architectures import convert_transformer
from raytrain.exports.image_processor import image_processor
from raytrain.extras import quiet_transformers
from raytrain.models.huggingface_config import text_configs, tokenizer_config
from raytrain.models.lora import merge_in_place
from raytrain.storage.location import Location
from raytrain.tasks.huggingface import is_huggingface
from raytrain.tasks.prompts import Ending, PromptEncoder

_OTHER_FORMATS = "Choose --format safetensors or mlflow."


def write_huggingface(trained: Trained, folder: Path) -> None:
    config = trained.config
    schema = trained.schema
    model: Any = trained.task.model
    folder.mkdir()
    if getattr(config.task, "reverse", False):
        raise InputError(f"This model reads backwards, and transformers would feed it forwards. {_OTHER_FORMATS}")
    if config.model.lora:
        merge_in_place(model, config.model.lora.scale)
    if isinstance(config.model, TransformerSettings | LlamaSettings) and (tokenizer := tokenizer_of(schema)):
        weights, model_config = convert_transformer(model.state_dict(), config.model, tokenizer)
        write_safetensors(weights, folder / "model.safetensors")
        _write_json(folder / "config.json", model_config)
    else:
        network = _network_in(model, config.model.kind)
        if isinstance(schema, ImageSchema) and schema.multi_label:
            network.config.problem_type = "multi_label_classification"  # Pipelines then apply a sigmoid.
        with quiet_transformers():
            _save_network(network, folder)
    write_preprocessing(trained, folder)


def write_preprocessing(trained: Trained, folder: Path) -> None:
    """Writes the image processor, or the tokenizer and the generation config, as far as the run knows them."""
    settings = trained.config.model
    schema = trained.schema
    architecture = architecture_in(trained.files) or {}
    if isinstance(schema, ImageSchema) and "preprocessor" in architecture:
        processor = image_processor(trained.config.data, schema, architecture["preprocessor"])
        _write_json(folder / "preprocessor_config.json", processor)
    if (tokenizer := tokenizer_of(schema)) is None:
        return
    if isinstance(settings, HuggingFaceSettings) and isinstance(schema, Tokenizer):
        architecture = _base_configs(trained, settings, schema, architecture)
    generation = architecture.get("generation") or {"bos_token_id": tokenizer.end}
    if not architecture.get("generation") and (own := getattr(trained.task.model, "generation_config", None)):
        generation = own.to_diff_dict()
    data = trained.config.data
    ending = (
        PromptEncoder.of(schema, data).ending
        if isinstance(schema, Tokenizer) and isinstance(data, TokenSettings)
        else "record"
    )
    config = {**architecture.get("tokenizer", {}), "eos_token": tokenizer.vocabulary[tokenizer.end]}
    if isinstance(schema, SequenceSchema):
        config = {**schema.config, "pad_token": tokenizer.vocabulary[schema.pad]}
    if isinstance(schema, TextsSchema):
        config |= {"model_max_length": schema.max_length, "padding_side": "right", "truncation_side": "right"}
    else:
        _write_generation(generation, tokenizer, ending, folder)
    _write_tokenizer(tokenizer, config, ending, folder)


def is_peft_model(model: nn.Module) -> bool:
    """Whether the user's own code has wrapped it for PEFT."""
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def _network_in(model: Any, kind: str) -> Any:
    """Finds the model from transformers that has all the weights. A user's wrapper may hold it."""
    weights = set(model.parameters())
    for module in model.modules():
        if is_huggingface(module) and set(module.parameters()) == weights:
            return module.merge_and_unload() if is_peft_model(module) else module
    raise InputError(
        f"Hugging Face's format is for the built-in transformers, and for a model from transformers with no weights "
        f"around it. This is {kind}. {_OTHER_FORMATS}"
    )


def _save_network(network: Any, folder: Path) -> None:
    """Writes what `save_pretrained` would, but a tensor at a time. A class with its own method gets them all."""
    from transformers import PreTrainedModel
    from transformers.core_model_loading import revert_weight_conversion

    if type(network).save_pretrained is not PreTrainedModel.save_pretrained:
        network.save_pretrained(
            folder, state_dict={name: computed(item) for name, item in network.state_dict().items()}
        )
        return
    state = network.state_dict(keep_vars=True)
    tied = network.all_tied_weights_keys
    left_out = {name for name in tied if name in state and state[name] is state.get(tied[name])}
    left_out.update(network._keys_to_ignore_on_save or ())
    weights = {name: tensor.detach() for name, tensor in state.items() if name not in left_out}
    network.save_pretrained(folder, state_dict={})
    write_safetensors(revert_weight_conversion(network, weights), folder / "model.safetensors")


def _base_configs(
    trained: Trained, settings: HuggingFaceSettings, schema: Tokenizer, stored: dict[str, Any]
) -> dict[str, Any]:
    """Returns the base model's generation and tokenizer configs: from the checkpoint, or else from the hub.

    If the run used another model's tokenizer, the tokenizer config is that model's.
    """
    try:
        configs = stored if "tokenizer" in stored else text_configs(settings, schema)
        source = getattr(trained.config.data, "tokenizer", settings.name)
        if source not in (settings.name, *FITTED_TOKENIZERS):
            if source.lower().endswith(".json"):
                source = Location.of(source).parent.url
            configs["tokenizer"] = tokenizer_config(source, schema) or configs["tokenizer"]
    except (InputError, SettingError) as error:
        reason = f"Their model {error.problem}" if isinstance(error, SettingError) else error
        raise InputError(
            f"The export needs a chat template and special tokens that this run does not hold. {reason} "
            "The formats safetensors and mlflow need only the run."
        ) from None
    return configs


def _write_generation(generation: dict[str, Any], tokenizer: Tokenizer, ending: Ending, folder: Path) -> None:
    """Writes the generation config, with the end token that the run learnt."""
    eos_ids = eos_token_ids(generation)
    if ending == "running line":
        generation = {**generation, "eos_token_id": None}
    elif tokenizer.end not in eos_ids:
        generation = {**generation, "eos_token_id": [*eos_ids, tokenizer.end] if eos_ids else tokenizer.end}
    _write_json(folder / "generation_config.json", generation)


def _write_tokenizer(tokenizer: Tokenizer, inherited: dict[str, Any], ending: Ending, folder: Path) -> None:
    _write_json(folder / "tokenizer.json", _tokenizer_definition(tokenizer, ending))
    config = {
        "unk_token": tokenizer.unknown_token,
        "model_input_names": ["input_ids", "attention_mask"],
        **inherited,
        # This class takes tokenizer.json as it is, as training did. A model's own would rebuild parts of it.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
    }
    _write_json(folder / "tokenizer_config.json", {key: value for key, value in config.items() if value is not None})


def _tokenizer_definition(tokenizer: Tokenizer, ending: Ending) -> Any:
    """Returns the contents of a tokenizer.json that gives the same ids as the run's tokenizer."""
    if isinstance(tokenizer, SubwordTokenizer):
        return {**tokenizer.definition, "truncation": None, "padding": None}
    ids = {token: index for index, token in enumerate(tokenizer.vocabulary)}
    if isinstance(tokenizer, WordTokenizer):
        steps: list[Any] = [normalizers.NFC()]
        if ending != "record":
            line_end = r"\n" if tokenizer.keep_blank_lines else r"\s*\n\s*"
            steps.append(normalizers.Replace(tokenizers.Regex(line_end), f" {tokenizer.vocabulary[tokenizer.end]} "))
        fast = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, tokenizer.unknown_token))
        fast.normalizer = normalizers.Sequence(steps)
        fast.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    elif isinstance(tokenizer, ByteTokenizer):
        fast = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], byte_fallback=True))
        fast.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    else:
        fast = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
        fast.normalizer = normalizers.NFC()
        fast.decoder = decoders.Sequence([decoders.Fuse()])
    return json.loads(fast.to_str())


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=1, ensure_ascii=False), encoding="utf-8")
