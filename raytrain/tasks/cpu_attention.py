"""Causal attention in bf16 on a CPU, as plain matrix products on a block of queries at a time.

torch's fused kernel takes half as long again there, and its gradients are no closer.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_BLOCK_TOKENS = 64


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Takes one document's tensors (heads, tokens, head_dim), and returns (tokens, heads, head_dim).

    Several heads of the query may share a head of the key and the value.
    """
    query = query.to(value.dtype)  # Under autocast, rotary positions may have widened these.
    key = key.to(value.dtype)
    grouped = query.unflatten(0, (len(key), -1)).transpose(1, 2)  # (groups, tokens, heads of a group, head_dim)
    with torch.autocast("cpu", enabled=False):
        output: Tensor = _CausalAttention.apply(grouped, key, value, scale)  # type: ignore[no-untyped-call]
    return output.transpose(0, 1).flatten(1, 2)


class _CausalAttention(torch.autograd.Function):
    """Keeps only its inputs, and computes each block's attention weights again in the backward pass."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        context.save_for_backward(query, key, value)
        context.scale = scale
        value = value.contiguous()
        outputs = [weights.to(value.dtype) @ value[:, : rows.stop] for rows, weights in _weights(query, key, scale)]
        return torch.unflatten(torch.cat(outputs, 1), 1, query.shape[1:3])

    @staticmethod
    def backward(context: Any, to_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = (tensor.contiguous() for tensor in context.saved_tensors)
        to_output = to_output.contiguous()
        to_query = []
        to_key = torch.zeros_like(key, dtype=torch.float32)
        to_value = torch.zeros_like(value, dtype=torch.float32)
        for rows, weights in _weights(query, key, context.scale):
            seen = slice(rows.stop)
            to_block = to_output[:, rows].flatten(1, 2)
            to_value[:, seen] += weights.to(value.dtype).mT @ to_block
            to_weights = (to_block @ value[:, seen].mT).float()
            to_scores = torch.ops.aten._softmax_backward_data(to_weights, weights, 2, weights.dtype).to(key.dtype)
            to_query.append(to_scores @ key[:, seen])
            to_key[:, seen] += to_scores.mT @ query[:, rows].flatten(1, 2)
        to_queries = torch.cat(to_query, 1).view_as(query)
        return to_queries * context.scale, to_key * context.scale, to_value, None


def _weights(query: Tensor, key: Tensor, scale: float) -> Iterator[tuple[slice, Tensor]]:
    """Yields each block's tokens, and its weights (groups, tokens x heads of a group, tokens so far).

    The scores are fp32, as in the fused kernel: in bf16, one of 30 would move its weight by a tenth.
    """
    _, length, heads, _ = query.shape
    queries = query.to(torch.float32, memory_format=torch.contiguous_format) * scale
    keys = key.to(torch.float32, memory_format=torch.contiguous_format)
    future = keys.new_full((_BLOCK_TOKENS, _BLOCK_TOKENS), -torch.inf).triu(1).repeat_interleave(heads, 0)
    for start in range(0, length, _BLOCK_TOKENS):
        stop = min(start + _BLOCK_TOKENS, length)
        scores = queries[:, start:stop].flatten(1, 2) @ keys[:, :stop].mT
        scores[:, :, start:] += future[: scores.shape[1], : stop - start]
        yield slice(start, stop), scores.softmax(2)
