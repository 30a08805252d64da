"""What the two transformers share: causal attention with a cache, rotary positions, and GPT-2's initialisation."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.models.linear import Linear

INIT_STD = 0.02

KVCache = tuple[Tensor, Tensor]
"""One block's keys and values, each (batch, heads, time, head_dim)."""
Rotary = tuple[Tensor, Tensor]
"""The cosines and signed sines of rotary embeddings (Su et al., 2021), each (time, head_dim)."""


def attend(
    query: Tensor, key: Tensor, value: Tensor, cache: KVCache | None, rotary: Rotary | None, dropout: float
) -> tuple[Tensor, KVCache]:
    """Maps tensors (batch, heads, time, head_dim) to (batch, time, width). Several queries may share a key's head."""
    if rotary:
        query = _apply_rotary(query, rotary)
        key = _apply_rotary(key, rotary)
    mask = None
    if cache:
        key = torch.cat([cache[0], key], 2)
        value = torch.cat([cache[1], value], 2)
        # `is_causal` would align the first query with the first key, and not with the first new one.
        mask = key.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril(cache[0].shape[2])
    is_grouped = bool(key.shape[1] < query.shape[1])  # Under tracing, sizes are tensors.
    attended = F.scaled_dot_product_attention(query, key, value, mask, dropout, not cache, enable_gqa=is_grouped)
    return attended.transpose(1, 2).flatten(2), (key.detach(), value.detach())


def rotary_at(positions: Tensor, head_dim: int, base: float) -> Rotary:
    angles = positions[:, None] * base ** (torch.arange(0, head_dim, 2, device=positions.device) / -head_dim)
    sines = angles.sin()  # (time, head_dim / 2)
    return angles.cos().repeat(1, 2), torch.cat([-sines, sines], 1)


def linear(in_features: int, out_features: int, bias: bool, std: float = INIT_STD) -> nn.Linear:
    layer = Linear(in_features, out_features, bias)
    nn.init.normal_(layer.weight, std=std)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def residual_std(layers: int) -> float:
    """Every block adds two terms to the residual stream, whose variance should not grow with the depth."""
    return INIT_STD / math.sqrt(2 * layers)


def _apply_rotary(x: Tensor, rotary: Rotary) -> Tensor:
    """Rotates each pair of features (i, i + head_dim / 2), as GPT-NeoX does."""
    cosines, sines = rotary
    return torch.addcmul(x * cosines, x.roll(x.shape[-1] // 2, -1), sines).to(x.dtype)
