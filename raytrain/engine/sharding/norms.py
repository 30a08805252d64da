"""The norms of sharded gradients, added up in whole numbers, so that they do not depend on where the cuts lie."""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from raytrain.engine.distributed.group import wait
from raytrain.engine.sharding.shards import ModelShards
from raytrain.optim.gradients import whole_shape

_CPU_CHUNK = 1 << 16  # It stays in the cache.
_GPU_CHUNK = 1 << 24
_LOWEST_EXPONENT = -90  # The scale must fit in fp32.


def gradient_norms(shards: ModelShards, parameters: list[Tensor]) -> Tensor:
    """Returns the norm of each parameter's whole gradient, in fp64. All ranks must call it.

    Each gradient is scaled by a power of two, such that the sum of its rounded squares cannot overflow 62 bits.
    """
    group = shards.group
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    largest = torch.stack([_largest(gradient) for gradient in gradients]).nan_to_num(math.inf, math.inf)
    if group.world_size > 1:
        wait(dist.all_reduce(largest, dist.ReduceOp.MAX, async_op=True))
    room = [(62 - whole_shape(parameter).numel().bit_length()) // 2 for parameter in parameters]
    exponents = largest.nan_to_num(posinf=0).frexp().exponent.clamp(min=_LOWEST_EXPONENT)
    scales = torch.ldexp(torch.ones_like(largest), torch.tensor(room, device=largest.device) - exponents)
    sums = torch.zeros(len(gradients), dtype=torch.int64, device=largest.device)
    for parameter, gradient, scale, total in zip(parameters, gradients, scales, sums, strict=True):
        if parameter in shards or group.rank == 0:
            for chunk in gradient.reshape(-1).split(_CPU_CHUNK if gradient.is_cpu else _GPU_CHUNK):
                total += (chunk * scale).square_().round_().sum(dtype=torch.int64)
    if group.world_size > 1:
        wait(dist.all_reduce(sums, async_op=True))
    return (sums.double().sqrt() / scales).where(largest.isfinite(), math.inf)


def _largest(gradient: Tensor) -> Tensor:
    if not gradient.numel():
        return gradient.new_zeros((), dtype=torch.float64)
    low, high = gradient.aminmax()
    return torch.maximum(-low, high).double()
