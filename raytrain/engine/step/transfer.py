"""Copies a slice to the device."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def on_device(rows: Any, device: torch.device) -> Any:
    """Copies the arrays and tensors in a nested slice to the device. A task may change the copies in place."""
    if isinstance(rows, np.ndarray) and rows.dtype.kind in "biuf":
        tensor = torch.tensor(rows)
        return _copy_to_gpu(tensor, device) if device.type == "cuda" else tensor
    if isinstance(rows, Tensor):
        can_pin = device.type == "cuda" and rows.is_cpu and rows.layout == torch.strided
        return _copy_to_gpu(rows, device) if can_pin else rows.to(device, copy=True)
    if callable(getattr(rows, "to", None)):  # Such as a tokenizer's batch, or a graph's.
        return rows.to(device)
    if isinstance(rows, Mapping):
        return {key: on_device(item, device) for key, item in rows.items()}
    if isinstance(rows, tuple | list):
        items = [on_device(item, device) for item in rows]
        return type(rows)(*items) if hasattr(rows, "_fields") else type(rows)(items)
    return rows


def _copy_to_gpu(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies on a stream of its own. The host runs ahead of the GPU, so the copy overlaps the slice before."""
    compute_stream = torch.cuda.current_stream(device)
    copy_stream = _copy_stream(device)
    with torch.cuda.stream(copy_stream):
        copy = tensor.contiguous().pin_memory().to(device, non_blocking=True)
    compute_stream.wait_stream(copy_stream)
    copy.record_stream(compute_stream)
    return copy


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
