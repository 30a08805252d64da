"""Real GPUs, and those that are only declared. Ray places workers on both alike."""

import pytest
import torch

NEEDS_CUDA = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device")]


def pretending(usable=None, ray_finds=None):
    """The variables of a process that takes torch to have `usable` GPUs, and whose Ray detects "COUNT:TYPE"."""
    variables = {}
    if usable is not None:
        variables["PRETEND_USABLE_GPUS"] = str(usable)
    if ray_finds is not None:
        variables["PRETEND_RAY_FINDS"] = ray_finds
    return variables
