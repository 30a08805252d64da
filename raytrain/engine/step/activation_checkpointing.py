"""Activation checkpointing: a block keeps only its inputs, and runs again in the backward pass."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.checkpoint import checkpoint

from raytrain.engine.blocks import blocks_of
from raytrain.engine.step.containers import is_container, rebuilt


def recompute_blocks(model: nn.Module) -> int:
    """Turns on activation checkpointing for the model's blocks, and returns how many it found.

    Their `forward` is replaced in place, so the names in the state dict stay as they are.
    """
    blocks = list(blocks_of(model))
    for block in blocks:
        block.forward = partial(_checkpointed_forward, block, block.forward)
    return len(blocks)


def _checkpointed_forward(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if torch.compiler.is_compiling():  # The compiler itself changes each buffer only once.
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)
    if any(map(is_lazy, itertools.chain(block.parameters(), block.buffers()))):  # Such a pass cannot be repeated.
        return forward(*args, **kwargs)
    return checkpoint(_Repeatable(block, forward), *args, use_reentrant=False, **kwargs)


class _Repeatable:
    """Runs a block's forward pass, and at each later call repeats it on copies of what the first one began with.

    So the repeat computes the same, and state moves only once: the block's own, and a cache among its arguments.
    """

    def __init__(self, block: nn.Module, forward: Callable[..., Any]) -> None:
        self._forward = forward
        self._modules = list(block.modules())
        self._attributes = _copy_attributes([vars(module) for module in self._modules])
        self._extra_states = _extra_states(self._modules)
        self._containers: dict[int | str, Any] | None = None
        """The arguments that are not tensors, by position or name."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
        if self._containers is None:
            containers = {key: value for key, value in arguments.items() if not isinstance(value, Tensor)}
            self._containers = _copy_containers(containers, {})
            return self._forward(*args, **kwargs)
        arguments |= _copy_containers(self._containers, {})
        positional = [arguments.pop(index) for index in range(len(args))]
        with self._first_state():
            return self._forward(*positional, **arguments)

    @contextlib.contextmanager
    def _first_state(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            live_states = _extra_states(self._modules)
            for module, attributes in zip(self._modules, _copy_attributes(self._attributes), strict=True):
                undo.callback(object.__setattr__, module, "__dict__", vars(module))
                object.__setattr__(module, "__dict__", attributes)
            for module, state in self._extra_states.items():
                undo.callback(module.set_extra_state, live_states[module])  # It may be written in place.
                module.set_extra_state(copy.deepcopy(state))
            yield


def _copy_attributes(modules: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Copies the `__dict__` of each module, with buffers of its own. Buffers that share memory still do."""
    memo: dict[int, Any] = {}

    def copy_buffer(buffer: Tensor | None) -> Tensor | None:
        if buffer is not None and (buffer.layout != torch.strided or buffer.requires_grad):
            return buffer.clone()
        return copy.deepcopy(buffer, memo)

    return [
        {**attributes, "_buffers": {name: copy_buffer(buffer) for name, buffer in attributes["_buffers"].items()}}
        for attributes in modules
    ]


def _extra_states(modules: list[nn.Module]) -> dict[nn.Module, Any]:
    holders = [module for module in modules if type(module).set_extra_state is not nn.Module.set_extra_state]
    return {module: copy.deepcopy(module.get_extra_state()) for module in holders}


def _copy_containers(value: Any, copies: dict[int, Any]) -> Any:
    """Copies lists, dicts and records at any depth. The tensors in them are shared."""
    if isinstance(value, Tensor) or not is_container(value):
        return value
    return rebuilt(value, partial(_copy_containers, copies=copies), copies)
