"""Turns the content of a file of tensors into tensors, whether it is the file itself or an index."""

import json
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import safetensors.torch
import torch
from torch import Tensor

from raytrain.deferred import ALL, computed, deferred
from raytrain.errors import InputError
from raytrain.nested import Tensors
from raytrain.runs.checkpoints import MODEL_FILE
from raytrain.runs.pieces import PieceReader, TensorIndex
from raytrain.storage.location import Location

_REMOTE_READS = 8


def open_tensors(content: bytes) -> Tensors:
    """Returns the tensors. Those of an index are deferred, so each is read when it is used."""
    index = TensorIndex.unpack(content)
    return safetensors.torch.load(content) if index is None else indexed_tensors(index)


def indexed_tensors(index: TensorIndex) -> Tensors:
    reader = PieceReader(index)
    tensors: Tensors = {}
    for name, entry in index.tensors.items():
        layout = torch.empty(entry.shape, dtype=vars(torch)[entry.dtype], device="meta")
        tensors[name] = deferred(layout, partial(_read_rows, reader, name, layout))
    return tensors | {alias: tensors[name] for alias, name in index.aliases.items()}


def pretrained_tensors(find: Callable[[str], Location | None]) -> Tensors | None:
    """Opens the safetensors files of a Hugging Face model, which `find` gives by name. Returns None if it has none."""
    if file := find(MODEL_FILE):
        return indexed_tensors(TensorIndex.of_file(file))
    if not (listing := find(f"{MODEL_FILE}.index.json")):
        return None
    tensors: Tensors = {}
    for name in sorted(set(json.loads(listing.read() or "")["weight_map"].values())):
        if "/" in name or not (file := find(name)):
            raise ValueError(f"it lacks {name}")
        tensors |= indexed_tensors(TensorIndex.of_file(file))
    return tensors


def read_rows(tensors: Tensors, rows: dict[str, slice], is_remote: bool) -> Tensors:
    """Brings tensors into memory: the given rows of some, and all of the others. A tied one is read once."""
    names = {id(tensor): name for name, tensor in reversed(tensors.items())}
    unique = [name for name, tensor in tensors.items() if names[id(tensor)] == name]

    def read(name: str) -> Tensor:
        return computed(tensors[name], rows.get(name, ALL))

    with ThreadPoolExecutor(_REMOTE_READS, "raytrain-load") as pool:
        values = dict(zip(unique, (pool.map if is_remote else map)(read, unique), strict=True))
    return {name: values[names[id(tensor)]] for name, tensor in tensors.items()}


def _read_rows(reader: PieceReader, name: str, layout: Tensor, rows: slice) -> Tensor:
    chosen = layout if rows == ALL else layout[rows]
    values = torch.empty(chosen.shape, dtype=layout.dtype, device="cpu")
    if not values.numel():
        return values
    start = (rows.start or 0) * math.prod(layout.shape[1:]) * layout.itemsize
    target = values.view(-1).view(torch.uint8).numpy().data
    filled = 0
    for chunk in reader.read(name, start, start + values.nbytes):
        target[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
    if filled != values.nbytes:
        raise InputError(f"The stored tensor {name} has bytes that do not fit its shape. Download or save it again.")
    return values
