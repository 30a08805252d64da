"""A causal transformer with Llama's layout (Touvron et al., 2023), and grouped queries (Ainslie et al., 2023)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.models import LlamaSettings
from raytrain.models.attention import INIT_STD, Decoder, KVCache, Rotary, attend, linear, residual_std, rotary_at

NORM_EPSILON = 1e-5


class Llama(Decoder):
    """A decoder with RMSNorm, SwiGLU and rotary positions, and without biases."""

    def __init__(self, settings: LlamaSettings, vocabulary_size: int) -> None:
        super().__init__()
        self.context = settings.context
        self.dropout = settings.dropout
        self.attention_widths = settings.layers * settings.hidden  # For counting FLOPs.
        self._head_dim = settings.hidden // settings.heads
        self._rotary_base = settings.rotary_base
        self.embedding = nn.Embedding(vocabulary_size, settings.hidden)
        self.blocks = nn.ModuleList(Block(settings) for _ in range(settings.layers))
        self.norm = nn.RMSNorm(settings.hidden, NORM_EPSILON)
        self.output = linear(settings.hidden, vocabulary_size, bias=False)
        nn.init.normal_(self.embedding.weight, std=INIT_STD)
        if settings.tied:
            self.output.weight = self.embedding.weight

    def with_positions(self, x: Tensor, start: int) -> tuple[Tensor, Rotary | None]:
        return x, rotary_at(torch.arange(start, start + x.shape[1], device=x.device), self._head_dim, self._rotary_base)


class Block(nn.Module):
    """A pre-norm block. One product gives the queries, keys and values, and one the MLP's gate and its input."""

    def __init__(self, settings: LlamaSettings) -> None:
        super().__init__()
        width = settings.hidden
        kv_heads = settings.kv_heads or settings.heads
        self.heads = [settings.heads, kv_heads, kv_heads]
        self.dropout = settings.dropout
        self.attention_norm = nn.RMSNorm(width, NORM_EPSILON)
        self.attention_in = linear(width, sum(self.heads) * width // settings.heads, False)
        self.attention_out = linear(width, width, False, residual_std(settings.layers))
        self.mlp_norm = nn.RMSNorm(width, NORM_EPSILON)
        self.mlp_in = linear(width, 2 * settings.mlp_width, False)
        self.mlp_out = linear(settings.mlp_width, width, False, residual_std(settings.layers))

    def forward(self, x: Tensor, cache: KVCache | None, rotary: Rotary) -> tuple[Tensor, KVCache]:
        dropout = self.dropout if self.training else 0.0
        qkv = self.attention_in(self.attention_norm(x)).unflatten(-1, (sum(self.heads), -1))
        query, key, value = qkv.transpose(1, 2).split(self.heads, 1)  # each (batch, heads, time, head_dim)
        attended, cache = attend(query, key, value, cache, rotary, dropout)
        x = x + F.dropout(self.attention_out(attended), dropout)
        gate, inputs = self.mlp_in(self.mlp_norm(x)).chunk(2, -1)
        x = x + F.dropout(self.mlp_out(F.silu(gate) * inputs), dropout)
        return x, cache
