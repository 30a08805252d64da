"""Lets a causal model from transformers read several documents as one sequence, with no attention between them."""

import itertools
from typing import Any

import torch
from torch import Tensor

from raytrain.tasks.cpu_attention import causal_attention
from raytrain.tasks.huggingface import are_close, first_setting, has_auxiliary_loss, try_on

_ATTENTION = "packed_sdpa"


def enable_packing(model: Any) -> None:
    """Gives the model an attention that is SDPA, but takes each document on its own if it is told their lengths."""
    import transformers

    transformers.AttentionInterface.register(_ATTENTION, _attend)
    transformers.AttentionMaskInterface.register(_ATTENTION, transformers.AttentionMaskInterface()["sdpa"])
    model.config.get_text_config()._attn_implementation = _ATTENTION


def packed_options(lengths: list[int], positions: Tensor, limit: int | None) -> dict[str, Any]:
    """Returns the model's arguments for documents of these lengths, whose `positions` (1, tokens) each start at 0.

    transformers would build a mask of tokens by tokens. Unless a document is longer than the `limit`, a stand-in takes
    its place.
    """
    options: dict[str, Any] = {"position_ids": positions, "document_lengths": lengths}
    if limit is None or max(lengths) <= limit:
        options["attention_mask"] = positions.new_ones((1, 1, 1, 1), dtype=torch.bool)
    return options


def longest_without_mask(model: Any) -> int | None:
    """Returns the length of document beyond which the model needs its mask, as under a sliding window."""
    if has_auxiliary_loss(model):  # A balancing loss would take the stand-in for a mask of padding.
        return 0
    return first_setting(model, ("sliding_window",)) or None


def keeps_documents_apart(model: Any, tokens: Tensor) -> bool:
    """Tries whether packing keeps a document's logits. A recurrence, a convolution or odd positions would not."""
    config = model.config.get_text_config()
    # Attention in chunks, or to chosen tokens, depends on the place in the sequence beyond any length that is tried.
    is_sparse = any("chunk" in key or "index" in key for key, value in vars(config).items() if _is_size(key, value))
    if config._attn_implementation not in ("sdpa", _ATTENTION) or is_sparse:
        return False
    longest = longest_without_mask(model)
    tokens = tokens[:, : longest or None]
    length = tokens.shape[1]
    positions = torch.arange(length, device=tokens.device)[None]
    alone = try_on(model, tokens).logits
    enable_packing(model)

    def second(first: Tensor, limit: int | None, places: Tensor = positions) -> Tensor:
        options = packed_options([length, length], torch.cat([positions, places], 1), limit)
        logits: Tensor = try_on(model, torch.cat([first, tokens], 1), **options).logits[:, length:]
        return logits

    try:
        for limit in {longest, 0}:
            packed = second(tokens, limit)
            # In half precision, only the last two comparisons are exact enough to show a small leak.
            if not (alone.isfinite().all() and packed.isfinite().all() and are_close(alone, packed, roundings=8)):
                break
            if not are_close(packed, second(tokens.flip(1), limit), roundings=0):
                break
        else:
            if not packed.equal(second(tokens, longest, positions.flip(1))):
                return True
    except Exception:  # A family may raise anything for an argument that it does not know.
        pass
    config._attn_implementation = "sdpa"
    return False


def _is_size(key: str, value: Any) -> bool:
    return isinstance(value, int) and value > 0 and "token" not in key and "feed_forward" not in key


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *args: Any,
    document_lengths: list[int] | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes tensors (1, heads, tokens, head_dim). The work grows with each length's square, not the sum's."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if document_lengths is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, *args, **options)
    bounds = itertools.pairwise(itertools.accumulate(document_lengths, initial=0))
    parts = (tensor.split(document_lengths, 2) for tensor in (query, key, value))
    outputs = []
    for (start, stop), queries, keys, values in zip(bounds, *parts, strict=True):
        mask = None
        if attention_mask is not None and attention_mask.shape[-1] > 1:
            mask = attention_mask[..., start:stop, start:stop]
        if mask is None and not args and _suits_cpu_attention(module, value, options):
            scale = options.get("scaling") or query.shape[-1] ** -0.5
            outputs.append(causal_attention(queries[0], keys[0], values[0], scale)[None])
        else:
            outputs.append(sdpa_attention_forward(module, queries, keys, values, mask, *args, **options)[0])
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0], None


def _suits_cpu_attention(module: Any, value: Tensor, options: dict[str, Any]) -> bool:
    is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    is_plain = not options.get("dropout") and options.get("softcap") is None and options.get("position_bias") is None
    return value.is_cpu and value.dtype == torch.bfloat16 and is_causal and is_plain
