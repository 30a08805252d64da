"""A folder for `from_pretrained`. The built-in transformer becomes a GPT-2, or if rotary a GPT-NeoX."""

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
from raytrain.exports.architectures import as_known_architecture
from raytrain.exports.image_processor import image_processor
from raytrain.exports.tensors import write_safetensors
from raytrain.models.text_conventions import end_tokens, text_conventions, tokenizer_settings
from raytrain.models.transformers_import import quiet_transformers
from raytrain.storage.location import Location
from raytrain.tasks.typed_text import TypedText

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
        with quiet_transformers():
            model.network.save_pretrained(folder)
    elif isinstance(config.model, HuggingFaceSettings) and isinstance(schema, Tokenizer):
        conventions = _conventions(trained, config.model, schema)
        with quiet_transformers():
            model.save_pretrained(folder)
        generation = conventions["generation"] or model.generation_config.to_diff_dict()
        _write_text_files(trained, schema, conventions["tokenizer"], generation, folder)
    elif isinstance(config.model, TransformerSettings) and isinstance(schema, Tokenizer):
        weights, described = as_known_architecture(model.state_dict(), config.model, schema)
        write_safetensors(weights, folder / "model.safetensors")
        _write_json(folder / "config.json", described)
        _write_text_files(trained, schema, {}, {"bos_token_id": schema.end}, folder)
    else:
        raise InputError(
            f"Hugging Face's format is for the model kinds huggingface and transformer, and this is "
            f"{config.model.kind}. {_OTHER_FORMATS}"
        )


def _conventions(trained: Trained, settings: HuggingFaceSettings, schema: Tokenizer) -> dict[str, Any]:
    """From the checkpoint, or from the base model if it lacks them. Another tokenizer brings its own."""
    model: Any = trained.task.model
    try:
        found = model.architecture if "tokenizer" in model.architecture else text_conventions(settings, schema)
        other = getattr(trained.config.data, "tokenizer", settings.name)
        if other not in (settings.name, *FITTED_TOKENIZERS):
            home = Location.of(other).parent.url if other.lower().endswith(".json") else other
            return {**found, "tokenizer": tokenizer_settings(home, schema) or found["tokenizer"]}
    except (InputError, SettingError) as error:
        reason = f"Their model {error.problem}" if isinstance(error, SettingError) else error
        raise InputError(
            f"The export needs a chat template and special tokens that this run does not hold. {reason} "
            "The formats safetensors and mlflow need only the run."
        ) from None
    return dict(found)


def _write_text_files(
    trained: Trained, tokenizer: Tokenizer, inherited: dict[str, Any], generation: dict[str, Any], folder: Path
) -> None:
    """`inherited` and `generation` are the base model's settings. The end token is the one that the run learnt."""
    data = trained.config.data
    text = TypedText.of(tokenizer, data if isinstance(data, TokenSettings) else None)
    if text.ending == "running line":
        generation = {**generation, "eos_token_id": None}
    elif tokenizer.end not in (ends := end_tokens(generation)):
        generation = {**generation, "eos_token_id": [*ends, tokenizer.end] if ends else tokenizer.end}
    _write_json(folder / "generation_config.json", generation)
    if isinstance(tokenizer, SubwordTokenizer):
        definition = {**tokenizer.definition, "truncation": None, "padding": None}
    else:
        definition = json.loads(_equivalent(text).to_str())
    _write_json(folder / "tokenizer.json", definition)
    described = {
        "unk_token": tokenizer.unknown_token,
        **inherited,
        "eos_token": tokenizer.vocabulary[tokenizer.end],
        # This class takes tokenizer.json as it is, as training did. A model's own would rebuild parts of it.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    _write_json(folder / "tokenizer_config.json", {key: value for key, value in described.items() if value is not None})


def _equivalent(text: TypedText) -> Any:
    tokenizer = text.tokenizer
    ids = {token: index for index, token in enumerate(tokenizer.vocabulary)}
    if isinstance(tokenizer, WordTokenizer):
        made = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, tokenizer.unknown_token))
        line_end = r"\n" if tokenizer.keep_blank_lines else r"\s*\n\s*"
        lines = normalizers.Replace(tokenizers.Regex(line_end), f" {tokenizer.vocabulary[tokenizer.end]} ")
        made.normalizer = normalizers.Sequence([normalizers.NFC(), *([] if text.ending == "record" else [lines])])
        made.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        return made
    is_bytes = isinstance(tokenizer, ByteTokenizer)
    made = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], byte_fallback=is_bytes))
    made.decoder = decoders.Sequence([*[decoders.ByteFallback()] * is_bytes, decoders.Fuse()])
    if not is_bytes:
        made.normalizer = normalizers.NFC()
    return made


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=1, ensure_ascii=False), encoding="utf-8")
