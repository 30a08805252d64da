"""Activation checkpointing: a block keeps only its inputs, and runs again in the backward pass."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def recompute_blocks(model: nn.Module) -> int:
    """Turns on activation checkpointing for the model's blocks, and returns how many it found.

    Their `forward` is replaced in place, so the names in the state dict stay as they are.
    """
    blocks = list(_blocks(model))
    for block in blocks:
        block.forward = partial(_checkpointed_forward, block, block.forward)
    return len(blocks)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the members of the outermost lists of modules. A single layer of a Sequential would save nothing."""
    for child in module.children():
        is_member = isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(child, nn.ModuleList)
        is_compound = isinstance(module, nn.ModuleList) or len(list(child.children())) > 0
        if is_member and is_compound and list(child.parameters()):
            yield child
        else:
            yield from _blocks(child)


def _checkpointed_forward(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not block.training or not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if torch.compiler.is_compiling():  # The compiler itself changes each buffer only once.
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)
    contexts = contextlib.nullcontext(), _RecomputeContext(block)
    return checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: contexts, **kwargs)


class _RecomputeContext:
    """Runs the recomputation on copies of the buffers that the forward pass began with, so statistics move only once.

    It is a class because a second backward pass enters it again.
    """

    def __init__(self, block: nn.Module) -> None:
        self._saved = [
            (module, name, buffer.clone())
            for module in block.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]

    def __enter__(self) -> None:
        self._live = [(module, name, getattr(module, name)) for module, name, _ in self._saved]
        for module, name, buffer in self._saved:
            setattr(module, name, buffer.clone())

    def __exit__(self, *_: object) -> None:
        for module, name, buffer in self._live:
            setattr(module, name, buffer)
