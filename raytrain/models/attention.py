"""What the two transformers share: their loop, causal attention with a cache, rotary positions and initialisation."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.models.compiled_kernels import causal_flex_attention, embed, suits_flex_attention
from raytrain.models.linear import Linear

INIT_STD = 0.02

KVCache = tuple[Tensor, Tensor]
"""One block's keys and values, each (batch, heads, time, head_dim)."""
Rotary = tuple[Tensor, Tensor]
"""The cosines and signed sines of rotary embeddings (Su et al., 2021), each (time, head_dim)."""


class Decoder(nn.Module):
    """A decoder-only language model. A subclass builds the layers, and says how positions enter."""

    embedding: nn.Module
    blocks: nn.ModuleList
    norm: nn.Module
    output: nn.Module
    dropout: float

    def with_positions(self, x: Tensor, start: int) -> tuple[Tensor, Rotary | None]:
        """Takes embeddings (batch, time, width) from position `start` on. It changes them, or returns a rotation."""
        raise NotImplementedError

    def forward(self, tokens: Tensor, apply_output: bool = True) -> Tensor:
        """Maps tokens (batch, time) to logits (batch, time, vocabulary), or else to the output layer's input."""
        return self.with_cache(tokens, None, apply_output)[0]

    def with_cache(
        self, tokens: Tensor, caches: list[KVCache] | None, apply_output: bool = True
    ) -> tuple[Tensor, list[KVCache]]:
        """Like `forward`, for tokens that follow those in `caches`. Returns new caches, and leaves these unchanged."""
        x, rotary = self.with_positions(embed(self.embedding, tokens), caches[0][0].shape[2] if caches else 0)
        x = F.dropout(x, self.dropout, self.training)  # (batch, time, width)
        next_caches = []
        for index, block in enumerate(self.blocks):
            x, cache = block(x, caches[index] if caches else None, rotary)
            next_caches.append(cache)
        x = self.norm(x)
        return self.output(x) if apply_output else x, next_caches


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
    if not cache and not dropout and suits_flex_attention(value):
        attended = causal_flex_attention(query, key, value)
    else:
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
