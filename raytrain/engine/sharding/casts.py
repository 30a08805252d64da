"""Keeps autocast's copies of the weights out of the saved activations, where they would add up to the whole model."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def casts_repeated(precision: str) -> contextlib.AbstractContextManager[Any]:
    """In half precision, has the backward pass cast each trained weight again, once its block is gathered."""
    if precision not in ("bf16", "fp16"):
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_pack, lambda unpack: unpack())


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    base = tensor if tensor._base is None else tensor._base
    if base.grad_fn is not None and base.grad_fn.name() == "ToCopyBackward0":
        weight = getattr(base.grad_fn.next_functions[0][0], "variable", None)
        if isinstance(weight, nn.Parameter) and (weight.device, weight.stride()) == (base.device, base.stride()):
            return partial(_cast, weight, base.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())
    return partial(_unchanged, tensor.detach(), tensor._version)


def _cast(weight: Tensor, dtype: torch.dtype, *layout: Any) -> Tensor:
    return weight.detach().to(dtype, copy=True).as_strided(*layout)


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """Makes the check that autograd leaves out under a hook."""
    if tensor._version != version:
        raise RuntimeError("A tensor that the backward pass needs has been modified by an in-place operation.")
    return tensor
