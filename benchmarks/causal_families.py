"""Checks every family of AutoModelForCausalLM beside transformers: python benchmarks/causal_families.py [TYPE...]

Each is shrunk and saved with random weights. It must build from that folder, rebuild from its stored config alone,
give the loss and the gradients of transformers' own forward pass, generate, and start afresh on other tokens. On
chats, packed or else padded, it must give the loss of each chat alone, and so must its LoRA base once it is rebuilt.
"""

import json
import re
import shutil
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional as F
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from raytrain.config.models import HuggingFaceSettings, LoraSettings
from raytrain.config.section import SettingError
from raytrain.config.tasks import LanguageSettings
from raytrain.data.arrays import ragged
from raytrain.data.text.tokenizers.byte import ByteTokenizer
from raytrain.engine.step.activation_checkpointing import recompute_blocks
from raytrain.engine.step.transfer import on_device
from raytrain.errors import InputError
from raytrain.models.huggingface import huggingface_model
from raytrain.models.lora import add_adapters
from raytrain.rng import CPU
from raytrain.tasks.chat import arrange, trained_features
from raytrain.tasks.cross_entropy import cross_entropy
from raytrain.tasks.huggingface_cache import find_cache_use
from raytrain.tasks.language import LanguageModelling
from raytrain.tasks.readers import reader_for
from raytrain.tasks.task import Loss, Slice

WINDOW = 12
POSITIONS = 32
VOCABULARY = 272
LAYERS = "num_hidden_layers|num_layers|n_layers?|num_blocks|(num_)?(de|en)coder_layers|depth|num_layers_per_stack"
# A whole number in a config is lowered to that of the first pattern that its name matches.
SIZES = {
    LAYERS + "|conf_num_hidden_layers|n_(input|output|recurrent)_layers": 2,
    "(decoder_|unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    ".*vocab(_size)?(_base)?|codebook_size|num_position_embeddings": 64,
    "(original_)?max_(position_embeddings|seq_len|target_positions)|n_positions|n_ctx": POSITIONS,
    "context_length|model_max_length": POSITIONS,
    "mamba_(n|num)_heads": 4,
    ".*heads?(?<!d_head)(?<!dim_head)|num_query_groups": 2,
    "qk_(rope|nope)_head_dim|rotary_dim": 8,
    ".*head_?(dim|size)|(mamba_)?d_head|dim_head|d_kv|kv_channels|.*_rank|.*lowrank|.*state_size|mamba_d_state": 16,
    "num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|zero_expert_num": 2,
    "n_group|topk_group|n_groups|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    ".*experts": 4,
    "sliding_window(_size)?|attention_window_size|(mamba_|attention_)?chunk_size|local_attention": 8,
    "mamba_d_ssm": 64,
    ".*(hidden|intermediate|embedding)_size.*|.*_dim|d_(model|ff|inner)|n_embd|dff|dim_ff|lru_width|.*channels?": 32,
    "feed_forward_size|.*(in|out)put_size|feature_size|image_size": 32,
}
# These make a family's shrunk sizes agree with each other, or give it every kind of layer that it has.
CHANGES: dict[str, dict[str, Any]] = {
    "bailing_hybrid": {"n_group": 1},
    "bamba": {"attn_layer_indices": [1], "z_loss_coefficient": 0.01},
    "big_bird": {"attention_type": "original_full"},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"ffn_hidden_size": 32, "moe_top_k": 2},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1, "num_hidden_layers": 3}
    | {"layer_types": None},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {"per_layer_config": {2: {"head_dim": 16, "q_lora_rank": 8}}},
    "gemma3n_vision": {"architecture": "test_resnet"},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"num_hidden_layers": 2, "num_layers_per_stack": None},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"num_hidden_layers": 5, "layer_types": None, "kv_source_layers": None, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "moshi": {"sliding_window": POSITIONS},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 32, "indexer_compress_ratio": 4},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"], "num_hidden_layers": 2}
    | {"hidden_dropout_prob": 0.0, "local_attention_probs_dropout_prob": 0.0},  # It seeds its dropout at random.
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
    | {"attention_hidden_size": 64, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 64, "attention_head_dim": 32, "mamba_headdim": 32},
}
# Without these, a family has no default config.
NEEDED = {"gemma4_assistant": {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}}}


def shrunk(config: Any) -> dict[str, Any]:
    """Lists the changes that make a default config tiny, turn its balancing loss on, and make an encoder causal."""
    values = config.to_dict()
    changes = {}
    for key, value in values.items():
        if key in config.sub_configs and isinstance(value, dict):
            changes[key] = {"model_type": value.get("model_type"), **shrunk(getattr(config, key))}
        elif key in ("is_decoder", "causal", "output_router_logits"):
            changes[key] = True
        elif re.fullmatch("(pad|bos|eos|decoder_start)_token_id", key) and isinstance(value, int):
            changes[key] = min(value, VOCABULARY - 1)
        elif key == "head_dim" and "qk_rope_head_dim" in values:
            changes[key] = 8
        elif key == "head_dim" and value is None:
            changes[key] = 16
        elif type(value) is int:
            size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), value)
            if size < value:
                changes[key] = size
    return changes | _one_layer_of_each_kind(values) | CHANGES.get(config.model_type, {})


def _one_layer_of_each_kind(values: dict[str, Any]) -> dict[str, Any]:
    count = values.get("num_hidden_layers")
    lists = {key: value for key, value in values.items() if isinstance(value, list) and len(value) == count}
    if not lists:
        return {}
    kinds = [repr(kind) for kind in zip(*lists.values(), strict=True)]
    kept = sorted({0, count - 1, *map(kinds.index, kinds)})
    return {"num_hidden_layers": len(kept), **{key: [value[index] for index in kept] for key, value in lists.items()}}


def write_family(family: str, folder: Path, **changes: Any) -> Any:
    """Saves a tiny model of the family, and returns it as a plain script loads it."""
    config_class = transformers.CONFIG_MAPPING[family]
    needed = NEEDED.get(family, {})
    sizes = shrunk(config_class(**needed))
    config = config_class(**sizes | {key: sizes[key] | value for key, value in needed.items()} | changes)
    config.save_pretrained(folder)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > 30e6:
        raise MemoryError(f"It still has {size:,} parameters.")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # Near their first weights, some layers do too little for a mistake in them to show.
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    config.save_pretrained(folder)  # On the hub, a model that also sees has all of its config.
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def build(folder: Path, architecture: dict[str, Any] | None = None, **settings: Any) -> LanguageModelling:
    model = huggingface_model(HuggingFaceSettings(name=str(folder), **settings), ByteTokenizer(), architecture)
    return LanguageModelling(model, LanguageSettings(window=WINDOW), ByteTokenizer())


def text(rows: int, length: int) -> Tensor:
    return torch.randint(3, 256, (rows, length), generator=torch.Generator().manual_seed(0))


def gradients(model: Any, loss: Tensor) -> dict[str, Tensor]:
    model.zero_grad()
    loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def plain_step(model: Any) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the family's own loss and gradients. Most families shift their labels, and older ones do not."""
    tokens = text(2, WINDOW + 1)
    inputs = tokens[:, :-1]
    targets = tokens[:, 1:].contiguous()
    torch.manual_seed(0)
    try:
        loss = model.train()(inputs, labels=targets, shift_labels=targets, use_cache=False).loss
    except ValueError:  # GIT takes labels only with an image.
        torch.manual_seed(0)
        loss = F.cross_entropy(model(inputs, use_cache=False).logits.flatten(0, 1), targets.flatten())
    return loss, gradients(model, loss)


def check_step(task: LanguageModelling, expected: tuple[Tensor, dict[str, Tensor]]) -> Loss:
    tokens = text(2, WINDOW + 1)
    task.model.train()
    torch.manual_seed(0)
    loss = task.loss(Slice({"inputs": tokens[:, :-1], "targets": tokens[:, 1:]}))
    mean = loss.total / loss.count
    torch.testing.assert_close((mean, gradients(task.model, mean)), expected, rtol=1e-4, atol=1e-5)
    return loss


@torch.no_grad()
def check_reading(task: LanguageModelling, plain: Any) -> None:
    """Reads a text in pieces of several sizes, with a detour from each state, and then past the end of the context."""
    task.model.eval()
    reader = task.language_model
    ids = text(1, WINDOW - 1)[0].tolist()
    logits = plain.eval()(torch.tensor([[ByteTokenizer.end, *ids]]), use_cache=False).logits
    expected = logits[0, :, : len(reader.vocabulary)].log_softmax(1)
    state = None
    for start, stop in ((0, 2), (2, 3), (3, 10), (10, 11)):
        state = reader.read(ids[start:stop], state)
        torch.testing.assert_close(state.log_probabilities, expected[stop], rtol=0, atol=1e-3)
        reader.read([7], state)
    assert WINDOW <= reader.context <= POSITIONS, f"The context is {reader.context}."
    reader.generate("a" * (reader.context - 2), 3, stop=False)


def check_chats(folder: Path, plain: Any) -> bool:
    """Reads chats, some longer than a sliding window, with a LoRA base that is built anew. Returns whether it packs."""
    chats = [text(1, 40)[0, start : start + length] for start, length in ((0, 5), (3, 13), (20, 12))]
    with torch.no_grad():
        logits = [plain.eval()(chat[None, :-1], use_cache=False).logits[0] for chat in chats]
    expected = sum(F.cross_entropy(own[1:], chat[2:], reduction="sum") for own, chat in zip(logits, chats, strict=True))
    rows = {"tokens": ragged(chat.numpy() for chat in chats)}
    rows["trained"] = ragged(np.arange(len(chat)) > 1 for chat in chats)
    settings = HuggingFaceSettings(name=str(folder), lora=LoraSettings(rank=2))
    first = huggingface_model(settings, ByteTokenizer(), None)
    add_adapters(first, settings.lora)
    reader_for(first, 256, WINDOW, wants_packing=True)
    model = huggingface_model(settings, ByteTokenizer(), json.loads(json.dumps(first.architecture)))
    add_adapters(model, settings.lora)
    model.load_state_dict(first.state_dict())
    reader = reader_for(model.eval(), 256, WINDOW, wants_packing=True)
    batch = Slice(on_device(arrange([""], reader.packs, False, rows, lambda longest: longest), CPU))
    readout = reader(batch)
    total, _ = cross_entropy(trained_features(readout, batch), batch["targets"], readout.head)
    torch.testing.assert_close(total, expected, rtol=1e-4, atol=1e-4)
    model.train()
    readout = reader(batch)
    cross_entropy(trained_features(readout, batch), batch["targets"], readout.head)[0].backward()
    assert any(parameter.grad is not None for parameter in model.parameters())
    return reader.packs


def check(family: str, folder: Path) -> tuple[str, str]:
    """Returns a verdict and its reason."""
    stage = "transformers"
    try:
        try:
            plain = write_family(family, folder)
            expected = plain_step(plain)
        except (ValueError, AttributeError):
            stage = "also fails in transformers"
            build(folder, pretrained=False)
            raise
        stage = "folder"
        first = build(folder)
        stage = "afresh"
        fresh = build(folder, pretrained=False)
        assert fresh.model(text(1, WINDOW), use_cache=False).logits.shape[2] == len(ByteTokenizer.vocabulary)
        stage = "chats"
        packs = check_chats(folder, plain)
        stage = "stored config"
        shutil.rmtree(folder)
        task = build(folder, json.loads(json.dumps(first.model.architecture, allow_nan=False)))
        task.model.load_state_dict(first.model.state_dict())
        stage = "loss"
        loss = check_step(first, expected)
        check_step(task, expected)
        stage = "flops"
        assert task.flops() > 0
        stage = "generation"
        check_reading(task, plain)
        stage = "after generation"
        assert task.model.state_dict().keys() == first.model.state_dict().keys()
        check_step(task, expected)
        stage = "activation checkpointing"
        if plain.supports_gradient_checkpointing:
            recompute_blocks(task.model)
        check_step(task, expected)
    except (InputError, SettingError) as error:
        return "refused", f"{stage}: {error}"
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        return ("not run", reason) if stage == "transformers" else ("FAILED", f"{stage}: {reason}")
    use = find_cache_use(task.model.eval(), VOCABULARY // 2, WINDOW)
    notes = {
        "auxiliary loss": loss.terms.get("auxiliary_loss", 0) > 0,
        "padded": not packs,
        "whole logits": not task.model.architecture["trials"]["ending"],
        "no cache": not use.name,
        "one token at a time after a cache": use.name and not use.takes_chunks,
    }
    return "equal", ", ".join(note for note, applies in notes.items() if applies)


def main() -> None:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    verdicts: Counter[str] = Counter()
    for family in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with tempfile.TemporaryDirectory() as scratch:
            verdict, reason = check(family, Path(scratch, "model"))
        verdicts[verdict] += 1
        print(f"{family:28}{verdict:9}{reason[:260]}", flush=True)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    print(f"transformers {transformers.__version__}: {counts}")
    sys.exit("FAILED" in verdicts)


if __name__ == "__main__":
    main()
