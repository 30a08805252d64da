"""Writes a folder that Hugging Face's `from_pretrained` opens: the weights, the configs and the tokenizer."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from raytrain.config.data import FITTED_TOKENIZERS, TokenSettings
from raytrain.config.models import HuggingFaceSettings, TransformerSettings
from raytrain.config.section import SettingError
from raytrain.data.images.schema import ImageSchema
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.data.text.tokenizers.byte import ByteTokenizer
from raytrain.data.text.tokenizers.counted import WordTokenizer
from raytrain.data.text.tokenizers.subword import SubwordTokenizer
from raytrain.engine.checkpoint.trained import Trained
from raytrain.errors import InputError
from raytrain.exports.architectures import convert_transformer
from raytrain.exports.image_processor import image_processor
from raytrain.exports.tensors import write_safetensors
from raytrain.models.huggingface import eos_token_ids, quiet_transformers, text_configs, tokenizer_config
from raytrain.storage.location import Location
from raytrain.tasks.prompts import Ending, PromptEncoder

_OTHER_FORMATS = "Choose --format safetensors or mlflow."


def write_huggingface(trained: Trained, folder: Path) -> None:
    config = trained.config
    schema = trained.schema
    model: Any = trained.task.model
    folder.mkdir()
    if getattr(config.task, "reverse", False):
        raise InputError(f"This model reads backwards, and transformers would feed it forwards. {_OTHER_FORMATS}")
    if isinstance(config.model, HuggingFaceSettings) and isinstance(schema, ImageSchema):
        processor = image_processor(config.data, schema, model.architecture["preprocessor"])
        _write_json(folder / "preprocessor_config.json", processor)
        if schema.multi_label:
            model.network.config.problem_type = "multi_label_classification"  # Pipelines then apply a sigmoid.
        with quiet_transformers():
            model.network.save_pretrained(folder)
    elif isinstance(config.model, HuggingFaceSettings) and isinstance(schema, Tokenizer):
        inherited = _base_configs(trained, config.model, schema)
        with quiet_transformers():
            model.save_pretrained(folder)
        generation = inherited["generation"] or model.generation_config.to_diff_dict()
        _write_text_files(trained, schema, inherited["tokenizer"], generation, folder)
    elif isinstance(config.model, TransformerSettings) and isinstance(schema, Tokenizer):
        weights, model_config = convert_transformer(model.state_dict(), config.model, schema)
        write_safetensors(weights, folder / "model.safetensors")
        _write_json(folder / "config.json", model_config)
        _write_text_files(trained, schema, {}, {"bos_token_id": schema.end}, folder)
    else:
        raise InputError(
            f"Hugging Face's format is for the model kinds huggingface and transformer, and this is "
            f"{config.model.kind}. {_OTHER_FORMATS}"
        )


def _base_configs(trained: Trained, settings: HuggingFaceSettings, schema: Tokenizer) -> dict[str, Any]:
    """Returns the base model's generation and tokenizer configs: from the checkpoint, or else from the hub.

    If the run used another model's tokenizer, the tokenizer config is that model's.
    """
    model: Any = trained.task.model
    try:
        configs = dict(model.architecture) if "tokenizer" in model.architecture else text_configs(settings, schema)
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


def _write_text_files(
    trained: Trained, tokenizer: Tokenizer, inherited: dict[str, Any], generation: dict[str, Any], folder: Path
) -> None:
    """Writes the tokenizer and the generation config, with the end token that the run learnt.

    `inherited` is the base model's tokenizer config, and `generation` is its generation config.
    """
    data = trained.config.data
    ending = PromptEncoder.of(tokenizer, data if isinstance(data, TokenSettings) else None).ending
    eos_ids = eos_token_ids(generation)
    if ending == "running line":
        generation = {**generation, "eos_token_id": None}
    elif tokenizer.end not in eos_ids:
        generation = {**generation, "eos_token_id": [*eos_ids, tokenizer.end] if eos_ids else tokenizer.end}
    _write_json(folder / "generation_config.json", generation)
    _write_json(folder / "tokenizer.json", _tokenizer_definition(tokenizer, ending))
    config = {
        "unk_token": tokenizer.unknown_token,
        **inherited,
        "eos_token": tokenizer.vocabulary[tokenizer.end],
        # This class takes tokenizer.json as it is, as training did. A model's own would rebuild parts of it.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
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
