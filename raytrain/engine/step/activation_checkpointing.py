"""Activation checkpointing: a block keeps only its inputs, and runs again in the backward pass."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def recompute_blocks(model: nn.Module) -> int:
    """Returns how many blocks it found. The names of the model's tensors stay as they are."""
    blocks = list(_blocks(model))
    for block in blocks:
        block.forward = partial(_forward, block, block.forward)
    return len(blocks)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists. A single layer would only keep what it keeps anyway."""
    for child in module.children():
        is_member = isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(child, nn.ModuleList)
        is_compound = any(True for _ in child.children()) or isinstance(module, nn.ModuleList)
        if is_member and is_compound and any(True for _ in child.parameters()):
            yield child
        else:
            yield from _blocks(child)


def _forward(block: nn.Module, forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    if not block.training or not torch.is_grad_enabled():
        return forward(*inputs, **options)
    if torch.compiler.is_compiling():  # The compiler itself changes each buffer only once.
        return checkpoint(forward, *inputs, use_reentrant=False, **options)
    contexts = contextlib.nullcontext(), _EarlierBuffers(block)
    return checkpoint(forward, *inputs, use_reentrant=False, context_fn=lambda: contexts, **options)


class _EarlierBuffers:
    """Lends the second run copies of the buffers that the first began with, so that statistics move only once."""

    def __init__(self, block: nn.Module) -> None:
        self._earlier = [
            (module, name, buffer.clone())
            for module in block.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]
        self._own: list[Tensor] = []

    def __enter__(self) -> None:
        self._own = [getattr(module, name) for module, name, _ in self._earlier]
        for module, name, buffer in self._earlier:
            setattr(module, name, buffer.clone())

    def __exit__(self, *_: object) -> None:
        for (module, name, _earlier), buffer in zip(self._earlier, self._own, strict=True):
            setattr(module, name, buffer)
