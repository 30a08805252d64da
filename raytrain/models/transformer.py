"""A causal transformer with GPT-2's layout and initialisation (Radford et al., 2019).

Its positions are learned, or rotary (Su et al., 2021).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.models import TransformerSettings
from raytrain.models.attention import INIT_STD, Decoder, KVCache, Rotary, attend, linear, residual_std, rotary_at

ROTARY_BASE = 10_000


class Transformer(Decoder):
    """A decoder with LayerNorm and GELU."""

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

    def with_positions(self, x: Tensor, start: int) -> tuple[Tensor, Rotary | None]:
        end = start + x.shape[1]
        if self.positions is None:
            return x, rotary_at(torch.arange(start, end, device=x.device), self._head_dim, ROTARY_BASE)
        return x + self.positions.weight[start:end], None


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
