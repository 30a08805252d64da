"""Many tensors as one for each type, so that keeping and sending them takes few kernels."""

from collections.abc import Iterable

import torch
from torch import Tensor

Flat = dict[torch.dtype, Tensor]


def flattened(tensors: Iterable[Tensor]) -> Flat:
    """Copies."""
    return {dtype: torch.cat([each.reshape(-1) for each in members]) for dtype, members in _by_type(tensors).items()}


def overwrite(tensors: Iterable[Tensor], flat: Flat) -> None:
    for dtype, members in _by_type(tensors).items():
        parts = flat[dtype].split([each.numel() for each in members])
        torch._foreach_copy_(members, [part.view(each.shape) for part, each in zip(parts, members, strict=True)])


def _by_type(tensors: Iterable[Tensor]) -> dict[torch.dtype, list[Tensor]]:
    by_type: dict[torch.dtype, list[Tensor]] = {}
    for tensor in tensors:
        by_type.setdefault(tensor.dtype, []).append(tensor.detach())
    return by_type
