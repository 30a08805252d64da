"""Tells a failed allocation from other errors, whatever a user's own error may say."""

import torch

_CUDA_ERROR_MEMORY_ALLOCATION = 2
# On the host, torch raises a plain RuntimeError, whose text begins in one of these ways.
_HOST_ERROR_PREFIXES = ("[enforce fail at alloc_cpu.cpp", "Storage size calculation overflowed")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError):
        return True
    if isinstance(error, torch.AcceleratorError):
        return getattr(error, "error_code", None) == _CUDA_ERROR_MEMORY_ALLOCATION
    return isinstance(error, RuntimeError) and str(error).startswith(_HOST_ERROR_PREFIXES)
