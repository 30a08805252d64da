"""A causal transformer with GPT-2's layout and initialisation (Radford et al., 2019).

Its positions are learned, or rotary (Su et al., 2021).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.models import TransformerSettings
from raytrain.models.attention import INIT_STD, KVCache, Rotary, attend, linear, residual_std, rotary_at

ROTARY_BASE = 10_000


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
        self.output = linear(settings.hidden, vocabulary_size, bias=False)
        nn.init.normal_(self.embedding.weight, std=INIT_STD)
        if self.positions is not None:
            nn.init.normal_(self.positions.weight, std=INIT_STD)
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
            rotary = rotary_at(torch.arange(start, end, device=tokens.device), self._head_dim, ROTARY_BASE)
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
        self.attention_norm = nn.LayerNorm(width, bias=bias)
        self.attention_in = linear(width, 3 * width, bias)
        self.attention_out = linear(width, width, bias, residual_std(settings.layers))
        self.mlp_norm = nn.LayerNorm(width, bias=bias)
        self.mlp_in = linear(width, 4 * width, bias)
        self.mlp_out = linear(4 * width, width, bias, residual_std(settings.layers))

    def forward(self, x: Tensor, cache: KVCache | None, rotary: Rotary | None) -> tuple[Tensor, KVCache]:
        dropout = self.dropout if self.training else 0.0
        qkv = self.attention_in(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))  # each (batch, heads, time, head_dim)
        attended, cache = attend(query, key, value, cache, rotary, dropout)
        x = x + F.dropout(self.attention_out(attended), dropout)
        x = x + F.dropout(self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x)))), dropout)
        return x, cache
