"""A causal transformer with GPT-2's layout and initialisation (Radford et al., 2019).

Its positions are learned, or rotary (Su et al., 2021).
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.models import TransformerSettings
from raytrain.models.linear import Linear

_INIT_STD = 0.02
ROTARY_BASE = 10_000

KVCache = tuple[Tensor, Tensor]
"""One block's keys and values, each (batch, heads, time, head_dim)."""
Rotary = tuple[Tensor, Tensor]
"""The cosines and signed sines of rotary embeddings, each (time, head_dim)."""


class Transformer(nn.Module):
    """A decoder-only language model."""

    def __init__(self, settings: TransformerSettings, vocabulary_size: int) -> None:
        super().__init__()
        assert settings.context is not None
        self.context = settings.context
        self.dropout = settings.dropout
        self.attention_widths = settings.layers * settings.hidden  # For counting FLOPs.
        self._head_dim = settings.hidden // settings.heads
        self.embedding = nn.Embedding(vocabulary_size, settings.hidden)
        self.positions = nn.Embedding(self.context, settings.hidden) if settings.positions == "learned" else None
        self.blocks = nn.ModuleList(Block(settings) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(settings.hidden, bias=settings.bias)
        self.output = _linear(settings.hidden, vocabulary_size, bias=False)
        nn.init.normal_(self.embedding.weight, std=_INIT_STD)
        if self.positions is not None:
            nn.init.normal_(self.positions.weight, std=_INIT_STD)
        if settings.tied:
            self.output.weight = self.embedding.weight

    def forward(self, tokens: Tensor, apply_output: bool = True) -> Tensor:
        """Maps tokens (batch, time) to logits (batch, time, vocabulary), or else to the output layer's input."""
        return self.with_cache(tokens, None, apply_output)[0]

    def with_cache(
        self, tokens: Tensor, caches: list[KVCache] | None, apply_output: bool = True
    ) -> tuple[Tensor, list[KVCache]]:
        """Like `forward`, for tokens that follow those in `caches`. Returns new caches, and leaves these unchanged."""
        start = caches[0][0].shape[2] if caches else 0
        end = start + tokens.shape[1]
        x = self.embedding(tokens)  # (batch, time, width)
        rotary = None
        if self.positions is None:
            rotary = _rotary(torch.arange(start, end, device=tokens.device), self._head_dim)
        else:
            x = x + self.positions.weight[start:end]
        x = F.dropout(x, self.dropout, self.training)
        next_caches = []
        for index, block in enumerate(self.blocks):
            x, cache = block(x, caches[index] if caches else None, rotary)
            next_caches.append(cache)
        x = self.norm(x)
        return self.output(x) if apply_output else x, next_caches


class Block(nn.Module):
    """A pre-norm block: causal self-attention and then an MLP, each added to the residual stream."""

    def __init__(self, settings: TransformerSettings) -> None:
        super().__init__()
        width = settings.hidden
        bias = settings.bias
        self.heads = settings.heads
        self.dropout = settings.dropout
        # Every block adds two terms to the residual stream, whose variance should not grow with the depth.
        residual_std = _INIT_STD / math.sqrt(2 * settings.layers)
        self.attention_norm = nn.LayerNorm(width, bias=bias)
        self.attention_in = _linear(width, 3 * width, bias)
        self.attention_out = _linear(width, width, bias, residual_std)
        self.mlp_norm = nn.LayerNorm(width, bias=bias)
        self.mlp_in = _linear(width, 4 * width, bias)
        self.mlp_out = _linear(4 * width, width, bias, residual_std)

    def forward(self, x: Tensor, cache: KVCache | None, rotary: Rotary | None) -> tuple[Tensor, KVCache]:
        dropout = self.dropout if self.training else 0.0
        qkv = self.attention_in(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each (batch, heads, time, head_dim)
        if rotary:
            query = _apply_rotary(query, rotary)
            key = _apply_rotary(key, rotary)
        mask = None
        if cache:
            key = torch.cat([cache[0], key], 2)
            value = torch.cat([cache[1], value], 2)
            # `is_causal` would align the first query with the first key, and not with the first new one.
            mask = key.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril(cache[0].shape[2])
        attended = F.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal=not cache)
        x = x + F.dropout(self.attention_out(attended.transpose(1, 2).flatten(2)), dropout)
        x = x + F.dropout(self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x)))), dropout)
        return x, (key, value)


def _rotary(positions: Tensor, head_dim: int) -> Rotary:
    angles = positions[:, None] * ROTARY_BASE ** (torch.arange(0, head_dim, 2, device=positions.device) / -head_dim)
    sines = angles.sin()  # (time, head_dim / 2)
    return angles.cos().repeat(1, 2), torch.cat([-sines, sines], 1)


def _apply_rotary(x: Tensor, rotary: Rotary) -> Tensor:
    """Rotates each pair of features (i, i + head_dim / 2), as GPT-NeoX does."""
    cosines, sines = rotary
    return torch.addcmul(x * cosines, x.roll(x.shape[-1] // 2, -1), sines).to(x.dtype)


def _linear(in_features: int, out_features: int, bias: bool, std: float = _INIT_STD) -> nn.Linear:
    layer = Linear(in_features, out_features, bias)
    nn.init.normal_(layer.weight, std=std)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer
