"""A causal transformer with GPT-2's layout and initialisation (Radford et al., 2019).

Its positions are learned, or rotary (Su et al., 2021).
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.models import TransformerSettings
from raytrain.models.kernels import Linear

_DEVIATION = 0.02
ROTARY_BASE = 10_000

Cache = tuple[Tensor, Tensor]
"""A block's keys and values."""
Rotation = tuple[Tensor, Tensor]
"""Cosines and signed sines, each (time, width / heads)."""


class Transformer(nn.Module):
    def __init__(self, settings: TransformerSettings, vocabulary_size: int) -> None:
        super().__init__()
        assert settings.context is not None
        self.context, self.dropout = settings.context, settings.dropout
        self.attention_widths, self._head_width = settings.layers * settings.hidden, settings.hidden // settings.heads
        self.embedding = nn.Embedding(vocabulary_size, settings.hidden)
        self.positions = nn.Embedding(self.context, settings.hidden) if settings.positions == "learned" else None
        self.blocks = nn.ModuleList(Block(settings) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(settings.hidden, bias=settings.bias)
        self.output = _linear(settings.hidden, vocabulary_size, False, _DEVIATION)
        nn.init.normal_(self.embedding.weight, std=_DEVIATION)
        if self.positions is not None:
            nn.init.normal_(self.positions.weight, std=_DEVIATION)
        if settings.tied:
            self.output.weight = self.embedding.weight

    def forward(self, tokens: Tensor) -> Tensor:
        """Logits (rows, time, vocabulary) for tokens (rows, time)."""
        return self.with_cache(tokens, None)[0]

    def with_cache(self, tokens: Tensor, caches: list[Cache] | None) -> tuple[Tensor, list[Cache]]:
        """The tokens follow those that `caches` hold, which are left as they are."""
        start, after = caches[0][0].shape[2] if caches else 0, []
        hidden, end, rotation = self.embedding(tokens), start + tokens.shape[1], None  # (rows, time, width)
        if self.positions is None:
            rotation = _rotation(torch.arange(start, end, device=tokens.device), self._head_width)
        else:
            hidden = hidden + self.positions.weight[start:end]
        hidden = F.dropout(hidden, self.dropout, self.training)
        for index, block in enumerate(self.blocks):
            hidden, cache = block(hidden, caches[index] if caches else None, rotation)
            after.append(cache)
        return self.output(self.norm(hidden)), after


class Block(nn.Module):
    def __init__(self, settings: TransformerSettings) -> None:
        super().__init__()
        width, bias = settings.hidden, settings.bias
        self.heads, self.dropout = settings.heads, settings.dropout
        # Every block adds two terms to the residual stream, whose variance should not grow with the depth.
        residual_deviation = _DEVIATION / math.sqrt(2 * settings.layers)
        self.attention_norm = nn.LayerNorm(width, bias=bias)
        self.attention_in = _linear(width, 3 * width, bias, _DEVIATION)
        self.attention_out = _linear(width, width, bias, residual_deviation)
        self.mlp_norm = nn.LayerNorm(width, bias=bias)
        self.mlp_in = _linear(width, 4 * width, bias, _DEVIATION)
        self.mlp_out = _linear(4 * width, width, bias, residual_deviation)

    def forward(self, hidden: Tensor, cache: Cache | None, rotation: Rotation | None) -> tuple[Tensor, Cache]:
        dropout = self.dropout if self.training else 0.0
        projected = self.attention_in(self.attention_norm(hidden)).unflatten(-1, (3, self.heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)  # each (rows, heads, time, width / heads)
        if rotation:
            query, key = _rotated(query, rotation), _rotated(key, rotation)
        visible = None
        if cache:
            key, value = torch.cat([cache[0], key], 2), torch.cat([cache[1], value], 2)
            visible = key.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril(cache[0].shape[2])
        attended = F.scaled_dot_product_attention(query, key, value, visible, dropout, is_causal=not cache)
        hidden = hidden + F.dropout(self.attention_out(attended.transpose(1, 2).flatten(2)), dropout)
        return hidden + F.dropout(self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(hidden)))), dropout), (key, value)


def _rotation(positions: Tensor, width: int) -> Rotation:
    angles = positions[:, None] * ROTARY_BASE ** (torch.arange(0, width, 2, device=positions.device) / -width)
    sines = angles.sin()
    return angles.cos().repeat(1, 2), torch.cat([-sines, sines], 1)


def _rotated(heads: Tensor, rotation: Rotation) -> Tensor:
    """Turns each pair of a number in the first half of a head and its fellow in the second."""
    cosines, sines = rotation
    return torch.addcmul(heads * cosines, heads.roll(heads.shape[-1] // 2, -1), sines).to(heads.dtype)


def _linear(inputs: int, outputs: int, bias: bool, deviation: float) -> nn.Linear:
    layer = Linear(inputs, outputs, bias)
    nn.init.normal_(layer.weight, std=deviation)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer
