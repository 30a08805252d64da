"""A folder for `from_pretrained`. The built-in transformer becomes a GPT-2, or if rotary a GPT-NeoX."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from raytrain.config.models import HuggingFaceSettings, TransformerSettings
from raytrain.data.tokenizers.base import Tokenizer
from raytrain.data.tokenizers.byte import ByteTokenizer
from raytrain.data.tokenizers.subword import SubwordTokenizer
from raytrain.engine.trained import Trained
from raytrain.errors import InputError
from raytrain.exports.architectures import as_known_architecture
from raytrain.exports.tensors import write_safetensors
from raytrain.models.huggingface import ImageClassifier, quiet_transformers

_BILINEAR = 2


def write_huggingface(trained: Trained, folder: Path) -> None:
    settings, schema = trained.config.model, trained.schema
    model: Any = trained.task.model
    folder.mkdir()
    if isinstance(settings, TransformerSettings) and isinstance(schema, Tokenizer):
        weights, config = as_known_architecture(model.state_dict(), settings, schema)
        write_safetensors(weights, folder / "model.safetensors")
        _write_json(folder / "config.json", config)
    elif isinstance(settings, HuggingFaceSettings):
        with quiet_transformers():
            (model.network if isinstance(model, ImageClassifier) else model).save_pretrained(folder)
    else:
        raise InputError(
            f"Hugging Face's format is for the model kinds huggingface and transformer, and this is {settings.kind}. "
            "Choose --format safetensors or mlflow."
        )
    if isinstance(schema, Tokenizer):
        _write_tokenizer(schema, folder)
    else:
        # ViT's is the plain one: it scales to a fixed size, and normalises.
        plain = {
            "image_processor_type": "ViTImageProcessor",
            "do_resize": True,
            "resample": _BILINEAR,
            "do_normalize": True,
        }
        _write_json(folder / "preprocessor_config.json", {**plain, **model.architecture["preprocessor"]})


def _write_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    definition = (
        tokenizer.definition if isinstance(tokenizer, SubwordTokenizer) else json.loads(_equivalent(tokenizer).to_str())
    )
    _write_json(folder / "tokenizer.json", definition)
    special = {"eos_token": tokenizer.vocabulary[tokenizer.end], "unk_token": tokenizer.unknown_token}
    described = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    _write_json(folder / "tokenizer_config.json", described | {key: token for key, token in special.items() if token})


def _equivalent(tokenizer: Tokenizer) -> Any:
    ids = {token: index for index, token in enumerate(tokenizer.vocabulary)}
    if tokenizer.name == "word":
        made = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, tokenizer.unknown_token))
        lines = normalizers.Replace(tokenizers.Regex(r"\s*\n\s*"), f" {tokenizer.vocabulary[tokenizer.end]} ")
        made.normalizer, made.pre_tokenizer = (
            normalizers.Sequence([normalizers.NFC(), lines]),
            pre_tokenizers.WhitespaceSplit(),
        )
        return made
    is_bytes = isinstance(tokenizer, ByteTokenizer)
    made = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], byte_fallback=is_bytes))
    made.decoder = decoders.Sequence([*[decoders.ByteFallback()] * is_bytes, decoders.Fuse()])
    if not is_bytes:
        made.normalizer = normalizers.NFC()
    return made


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=1, ensure_ascii=False), encoding="utf-8")
