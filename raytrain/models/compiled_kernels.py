"""Kernels for a compiled transformer on a GPU, where the deterministic ones that torch would choose are slow."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention

_BLOCK_TOKENS = 128
_MIN_FLEX_TOKENS = 512
_HOPPER = 9


def embed(layer: nn.Module, tokens: Tensor) -> Tensor:
    """Calls an embedding. Its compiled backward pass would add the gradients of a frequent token one after another."""
    if _is_compiled_and_exact(tokens) and type(layer) is nn.Embedding:
        vectors: Tensor = _Embedding.apply(layer.weight, tokens)  # type: ignore[no-untyped-call]
    else:
        vectors = layer(tokens)
    return vectors


def suits_flex_attention(value: Tensor) -> bool:
    """Says whether it is faster for values (batch, heads, time, head_dim), as far as that has been measured."""
    *_, time, head_dim = value.shape
    if not _is_compiled_and_exact(value) or torch.cuda.get_device_properties(value.device).major != _HOPPER:
        return False
    return value.itemsize == 2 and head_dim == 64 and time >= _MIN_FLEX_TOKENS and time % _BLOCK_TOKENS == 0


def causal_flex_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Its backward pass is deterministic by design, and FlashAttention's only at a price."""
    time = query.shape[2]
    count = time // _BLOCK_TOKENS
    blocks = torch.arange(count, dtype=torch.int32, device=query.device)
    from_first = blocks.repeat(1, 1, count, 1)  # (1, 1, blocks, blocks): for each block, a list of others
    from_own = (from_first + blocks[:, None]) % count
    before = blocks[None, None]  # (1, 1, blocks)
    one = torch.ones_like(before)
    # Only the blocks on the diagonal need the mask. Queries see those before them whole.
    mask = BlockMask(
        seq_lengths=(time, time),
        kv_num_blocks=one,
        kv_indices=from_own,
        full_kv_num_blocks=before,
        full_kv_indices=from_first,
        q_num_blocks=one,
        q_indices=from_own,
        full_q_num_blocks=count - 1 - before,
        full_q_indices=(from_own + 1) % count,
        BLOCK_SIZE=(_BLOCK_TOKENS, _BLOCK_TOKENS),
        mask_mod=_is_visible,
    )
    is_grouped = key.shape[1] < query.shape[1]
    attended: Any = flex_attention(query, key, value, block_mask=mask, enable_gqa=is_grouped)
    return attended  # type: ignore[no-any-return]


def _is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return query >= key


def _is_compiled_and_exact(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.compiler.is_compiling() and torch.are_deterministic_algorithms_enabled()


class _Embedding(torch.autograd.Function):
    """Hides the eager backward kernel from the compiler, which would replace it."""

    @staticmethod
    def forward(context: Any, weight: Tensor, tokens: Tensor) -> Tensor:
        context.save_for_backward(tokens)
        context.rows = len(weight)
        return torch.embedding(weight, tokens)

    @staticmethod
    def backward(context: Any, to_vectors: Tensor) -> tuple[Tensor, None]:
        return torch.ops.raytrain.embedding_backward(to_vectors, *context.saved_tensors, context.rows), None


@torch.library.custom_op("raytrain::embedding_backward", mutates_args=())
def _embedding_backward(to_vectors: Tensor, tokens: Tensor, rows: int) -> Tensor:
    to_weight: Tensor = torch.ops.aten.embedding_dense_backward(to_vectors, tokens, rows, -1, False)
    return to_weight


@_embedding_backward.register_fake
def _shape_of_gradient(to_vectors: Tensor, tokens: Tensor, rows: int) -> Tensor:
    return to_vectors.new_empty(rows, to_vectors.shape[-1])
