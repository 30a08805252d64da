"""Copies a slice to the device."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raytrain.engine.step.containers import attributes, is_container, rebuilt
from raytrain.rng import CPU


def on_device(rows: Any, device: torch.device) -> Any:
    """Copies a slice to the device, in the classes that it has. A task may change the copy in place.

    NumPy's arrays of numbers become tensors, except within an object that is more than a collection.
    """
    return _copy(rows, device, arrays_to_tensors=True, copies={})


def overwrite(target: Tensor, column: Tensor | np.ndarray) -> None:
    """Copies a column into the tensor that a graph reads, once the work before it is done."""
    source = column if isinstance(column, Tensor) else torch.from_numpy(column.copy())
    target.copy_(source.pin_memory() if target.is_cuda and source.is_cpu else source, non_blocking=True)


def _copy(value: Any, device: torch.device, arrays_to_tensors: bool, copies: dict[int, Any]) -> Any:
    if isinstance(value, Tensor):
        return _copy_tensor(value, device)
    if isinstance(value, np.ndarray):
        array = value.copy(order="K")
        if not arrays_to_tensors or array.dtype.kind not in "biuf":
            return array
        tensor = torch.from_numpy(array)
        return _copy_to_gpu(tensor, device) if device.type == "cuda" else tensor

    moves_itself = callable(getattr(type(value), "to", None))
    is_collection = isinstance(value, Mapping | list | tuple)
    result = value
    if is_container(value) and (is_collection or moves_itself or _holds_tensor(value)):
        # Its own `to` may leave a tensor on the host, as that of a PackedSequence does, and may work in place.
        target = CPU if moves_itself and not isinstance(value, Mapping) else device
        converts = arrays_to_tensors and is_collection and not moves_itself
        convert = functools.partial(_copy, device=target, arrays_to_tensors=converts, copies=copies)
        result = rebuilt(value, convert, copies)
    if moves_itself and (moved := result.to(device)) is not None:
        return moved
    return result


def _holds_tensor(record: Any) -> bool:
    """Searches all that an object refers to. One without a tensor, such as a path or a vocabulary, is not copied."""
    pending = [record]
    seen = set()
    while pending:
        value = pending.pop()
        if isinstance(value, Tensor):
            return True
        if id(value) not in seen and is_container(value):
            seen.add(id(value))
            pending += attributes(value).values()
            if isinstance(value, dict):
                pending += dict.values(value)
            elif isinstance(value, list | tuple):
                pending += value
    return False


def _copy_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    if is_plain and tensor.is_cpu and device.type == "cuda":
        result = _copy_to_gpu(tensor, device)
    else:
        result = tensor.to(device, copy=True)
    for name, attribute in vars(tensor).items():  # `to` drops what a subclass has noted on the tensor.
        vars(result).setdefault(name, attribute)
    return result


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
