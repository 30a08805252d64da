"""Converts a built-in transformer to the Hugging Face architecture that has its layout: GPT-2, GPT-NeoX or Llama."""

from typing import Any

import torch

from raytrain.config.models import LlamaSettings, TransformerSettings
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.models.llama import NORM_EPSILON
from raytrain.models.transformer import ROTARY_BASE
from raytrain.nested import Tensors

_BUILT_IN = ("attention_norm", "attention_in", "attention_out", "mlp_norm", "mlp_in", "mlp_out")
_GPT2 = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
_NEOX = (
    "input_layernorm",
    "attention.query_key_value",
    "attention.dense",
    "post_attention_layernorm",
    "mlp.dense_h_to_4h",
    "mlp.dense_4h_to_h",
)

Model = tuple[Tensors, dict[str, Any]]
"""A model's weights, and the contents of its config.json."""


def convert_transformer(state: Tensors, settings: TransformerSettings | LlamaSettings, tokenizer: Tokenizer) -> Model:
    if isinstance(settings, LlamaSettings):
        weights, config = _llama(state, settings)
    else:
        weights, config = (_gpt2 if settings.positions == "learned" else _neox)(state, settings)
    shared = {"vocab_size": len(tokenizer.vocabulary), "tie_word_embeddings": settings.tied}
    return weights, config | shared | dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.end)


def _gpt2(state: Tensors, settings: TransformerSettings) -> Model:
    layers = _layers(state, settings, "transformer.h", _GPT2, "transformer.ln_f")
    weights = {name: tensor.t() for name, tensor in layers.items()}  # GPT-2 keeps (inputs, outputs).
    weights["transformer.wte.weight"] = state["embedding.weight"]
    weights["transformer.wpe.weight"] = state["positions.weight"]
    if not settings.tied:
        weights["lm_head.weight"] = state["output.weight"]
    return weights, {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "n_positions": settings.context,
        "n_embd": settings.hidden,
        "n_layer": settings.layers,
        "n_head": settings.heads,
        "activation_function": "gelu",
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), settings.dropout),
    }


def _neox(state: Tensors, settings: TransformerSettings) -> Model:
    weights = _layers(state, settings, "gpt_neox.layers", _NEOX, "gpt_neox.final_layer_norm")
    for name, tensor in weights.items():
        if "query_key_value" in name:  # GPT-NeoX keeps each head's query, key and value together.
            weights[name] = tensor.unflatten(0, (3, settings.heads, -1)).transpose(0, 1).flatten(0, 2)
    weights["gpt_neox.embed_in.weight"] = state["embedding.weight"]
    if not settings.tied:
        weights["embed_out.weight"] = state["output.weight"]
    return weights, {
        "model_type": "gpt_neox",
        "architectures": ["GPTNeoXForCausalLM"],
        "max_position_embeddings": settings.context,
        "hidden_size": settings.hidden,
        "intermediate_size": 4 * settings.hidden,
        "num_hidden_layers": settings.layers,
        "num_attention_heads": settings.heads,
        "hidden_act": "gelu",
        "use_parallel_residual": False,
        "rotary_pct": 1.0,
        "rotary_emb_base": ROTARY_BASE,
        **dict.fromkeys(("hidden_dropout", "attention_dropout"), settings.dropout),
    }


def _llama(state: Tensors, settings: LlamaSettings) -> Model:
    kv_heads = settings.kv_heads or settings.heads
    kv_width = kv_heads * settings.hidden // settings.heads
    rows = {
        "attention_norm": {"input_layernorm": settings.hidden},
        "attention_in": {
            "self_attn.q_proj": settings.hidden,
            "self_attn.k_proj": kv_width,
            "self_attn.v_proj": kv_width,
        },
        "attention_out": {"self_attn.o_proj": settings.hidden},
        "mlp_norm": {"post_attention_layernorm": settings.hidden},
        "mlp_in": {"mlp.gate_proj": settings.mlp_width, "mlp.up_proj": settings.mlp_width},
        "mlp_out": {"mlp.down_proj": settings.hidden},
    }
    weights = {"model.embed_tokens.weight": state["embedding.weight"], "model.norm.weight": state["norm.weight"]}
    for index in range(settings.layers):
        for ours, theirs in rows.items():
            parts = torch.split(state[f"blocks.{index}.{ours}.weight"], list(theirs.values()))
            weights |= {f"model.layers.{index}.{name}.weight": part for name, part in zip(theirs, parts, strict=True)}
    if not settings.tied:
        weights["lm_head.weight"] = state["output.weight"]
    return weights, {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "max_position_embeddings": settings.context,
        "hidden_size": settings.hidden,
        "intermediate_size": settings.mlp_width,
        "num_hidden_layers": settings.layers,
        "num_attention_heads": settings.heads,
        "num_key_value_heads": kv_heads,
        "hidden_act": "silu",
        "rms_norm_eps": NORM_EPSILON,
        "rope_theta": float(settings.rotary_base),
        "attention_dropout": settings.dropout,
    }


def _layers(state: Tensors, settings: TransformerSettings, blocks: str, names: tuple[str, ...], norm: str) -> Tensors:
    """Renames the tensors of the blocks and of the final norm. A bias that the model lacks becomes zeros."""
    renamed = {"norm": norm} | {
        f"blocks.{index}.{ours}": f"{blocks}.{index}.{theirs}"
        for index in range(settings.layers)
        for ours, theirs in zip(_BUILT_IN, names, strict=True)
    }
    weights = {}
    for ours, theirs in renamed.items():
        weight = state[f"{ours}.weight"]
        weights[f"{theirs}.weight"] = weight
        weights[f"{theirs}.bias"] = state.get(f"{ours}.bias", torch.zeros(len(weight)))
    return weights
