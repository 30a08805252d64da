"""Groups gradients into buckets, each of which crosses the ranks as one flat tensor."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from raytrain.engine.distributed.exchange import fill_with_nothing

_BUCKET_BYTES = 16 << 20
# A gradient in a bucket is aligned like a tensor of its own. A GPU would otherwise take its norm in another order.
_ALIGNMENT = 512


class Bucket:
    """Lays out the gradients of some parameters of one dtype, with the strides that autograd gives them."""

    def __init__(self, parameters: Mapping[int, Tensor]) -> None:
        """The keys are the parameters' numbers."""
        self.keys = list(parameters)
        self.dtype = parameters[self.keys[0]].dtype
        self.size = 0
        self._places: dict[int, tuple[torch.Size, tuple[int, ...], int]] = {}
        for key, parameter in parameters.items():
            strides = torch.empty_like(parameter, device="meta").stride()
            if strides != parameter.stride():  # It has gaps in memory.
                strides = torch.empty(parameter.shape, device="meta").stride()
            self._places[key] = parameter.shape, strides, self.size
            self.size += aligned_bytes(parameter) // self.dtype.itemsize

    def views(self, flat: Tensor) -> dict[int, Tensor]:
        start = flat.storage_offset()
        return {
            key: flat.as_strided(shape, strides, start + offset)
            for key, (shape, strides, offset) in self._places.items()
        }

    def fill(self, flat: Tensor, gradients: Mapping[int, Tensor]) -> None:
        views = self.views(flat)
        if gradients:
            torch._foreach_copy_([views.pop(key) for key in gradients], list(gradients.values()))
        for unused in views.values():
            fill_with_nothing(unused)


def make_buckets(parameters: list[Tensor], order: Iterable[int]) -> list[Bucket]:
    """Fills buckets in the order in which the gradients become ready, and returns them in the order that they do."""
    groups: dict[int, dict[int, Tensor]] = {}
    filling: dict[torch.dtype, tuple[dict[int, Tensor], int]] = {}
    for key in order:
        parameter = parameters[key]
        members, size = filling.pop(parameter.dtype, ({}, 0))
        members[key] = parameter
        size += parameter.nbytes
        first = next(iter(members))
        groups.pop(first, None)  # A bucket is ready with its last member, so it moves to the end.
        groups[first] = members
        if size < _BUCKET_BYTES:
            filling[parameter.dtype] = members, size
    return [Bucket(members) for members in groups.values()]


def aligned_bytes(parameter: Tensor) -> int:
    return parameter.nbytes + -parameter.nbytes % _ALIGNMENT
