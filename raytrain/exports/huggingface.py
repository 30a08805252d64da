"""A folder for `from_pretrained`. The built-in transformer becomes a GPT-2, whose layout it has."""

import json
from pathlib import Path
from typing import Any

import tokenizers
import torch
from tokenizers import decoders, normalizers, pre_tokenizers

from raytrain.config.models import HuggingFaceSettings, TransformerSettings
from raytrain.data.tokenizers.base import Tokenizer
from raytrain.data.tokenizers.byte import ByteTokenizer
from raytrain.data.tokenizers.subword import SubwordTokenizer
from raytrain.engine.trained import Trained
from raytrain.engine.weights import Tensors
from raytrain.errors import InputError
from raytrain.exports.tensors import write_safetensors
from raytrain.models.huggingface import ImageClassifier, quiet_transformers

_BLOCK_NAMES = {
    "attention_norm": "ln_1",
    "attention_in": "attn.c_attn",
    "attention_out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp_in": "mlp.c_fc",
    "mlp_out": "mlp.c_proj",
}
_BILINEAR = 2


def write_huggingface(trained: Trained, folder: Path) -> None:
    settings, schema = trained.config.model, trained.schema
    model: Any = trained.task.model
    folder.mkdir()
    if isinstance(settings, TransformerSettings) and isinstance(schema, Tokenizer):
        write_safetensors(_gpt2_weights(model.state_dict(), settings), folder / "model.safetensors")
        _write_json(folder / "config.json", _gpt2_config(settings, schema))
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


def _gpt2_weights(own: Tensors, settings: TransformerSettings) -> Tensors:
    layers = {"norm": "ln_f"} | {
        f"blocks.{index}.{ours}": f"h.{index}.{theirs}"
        for index in range(settings.layers)
        for ours, theirs in _BLOCK_NAMES.items()
    }
    weights = {"transformer.wte.weight": own["embedding.weight"], "transformer.wpe.weight": own["positions.weight"]}
    for ours, theirs in layers.items():
        weight = own[f"{ours}.weight"]
        weights[f"transformer.{theirs}.weight"] = weight.t()  # GPT-2 keeps (inputs, outputs).
        weights[f"transformer.{theirs}.bias"] = own.get(f"{ours}.bias", torch.zeros(len(weight)))
    return weights if settings.tied else {**weights, "lm_head.weight": own["output.weight"]}


def _gpt2_config(settings: TransformerSettings, tokenizer: Tokenizer) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": len(tokenizer.vocabulary),
        "n_positions": settings.context,
        "n_embd": settings.hidden,
        "n_layer": settings.layers,
        "n_head": settings.heads,
        "activation_function": "gelu",
        "tie_word_embeddings": settings.tied,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), settings.dropout),
        **dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.end),
    }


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
