"""Puts a slice's rows on the device."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def on_device(rows: Any, device: torch.device) -> Any:
    """Copies, so that a task may change them in place."""
    if isinstance(rows, np.ndarray) and rows.dtype.kind in "biuf":
        return _sent(torch.tensor(rows), device) if device.type == "cuda" else torch.tensor(rows)
    if isinstance(rows, Tensor):
        can_pin = device.type == "cuda" and rows.is_cpu and rows.layout == torch.strided
        return _sent(rows, device) if can_pin else rows.to(device, copy=True)
    if callable(getattr(rows, "to", None)):  # Such as a tokenizer's batch, or a graph's.
        return rows.to(device)
    if isinstance(rows, Mapping):
        return {key: on_device(item, device) for key, item in rows.items()}
    if isinstance(rows, tuple | list):
        items = [on_device(item, device) for item in rows]
        return type(rows)(*items) if hasattr(rows, "_fields") else type(rows)(items)
    return rows


def _sent(rows: Tensor, device: torch.device) -> Tensor:
    """The host runs ahead of the GPU, so on a stream of its own this copy overlaps the slice before."""
    computing, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        sent = rows.contiguous().pin_memory().to(device, non_blocking=True)
    computing.wait_stream(copying)
    sent.record_stream(computing)
    return sent


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
