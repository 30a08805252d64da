"""A quick checksum that tells whether a tensor has changed."""

import functools

import torch
from torch import Tensor

from raytrain.deferred import computed

_WORDS = 1 << 18


def checksum(tensor: Tensor) -> Tensor:
    """Hashes a dense tensor's bits where it lies, about as fast as they can be read. It notices change, not malice."""
    content = computed(tensor).reshape(-1).contiguous().view(torch.uint8)
    is_aligned = not (len(content) % 8 or content.storage_offset() % 8)
    words = content.view(torch.int64) if is_aligned else content
    factors = _odd_factors(tensor.device)
    return torch.stack([(part * factors[: len(part)]).sum() for part in words.split(_WORDS)]).cpu()


@functools.cache
def _odd_factors(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(1 << 62, (_WORDS,), generator=generator) | 1).to(device)
