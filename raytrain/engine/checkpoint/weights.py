"""A model's weights in a checkpoint: laying them out as safetensors, hashing them, and loading them."""

import contextlib
import functools
import json
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from raytrain.deferred import computed
from raytrain.errors import InputError
from raytrain.nested import Tensors, from_tensors, placed, to_tensors
from raytrain.runs.checkpoints import AVERAGE_FILE, MODEL_FILE, TASK_FILE
from raytrain.runs.pieces import Buffer, TensorEntry, weights_digest
from raytrain.stored_tensors import open_tensors
from raytrain.tasks.modules import HELD

ReadFile = Callable[[str, bytes], Tensors]
"""Takes the name and the content of a checkpoint's file, and gives its tensors."""

_ALIGNMENT = 8


class TensorFile:
    """Holds a safetensors file in host memory, and copies tensors straight into it.

    The library would copy them twice more, while it holds the GIL. The memory is kept for the next save, since fresh
    pages take several times as long to fill.
    """

    def __init__(self) -> None:
        self.content = bytearray()
        self.tensors: Tensors = {}
        """Views of the content."""
        self.offsets: dict[str, int] = {}
        self._header = b""

    def fill(self, tensors: Tensors) -> None:
        header, places = _layout(tensors)
        if header != self._header:
            self._header = header
            self.content = bytearray(len(header) + sum(tensor.nbytes for tensor in tensors.values()))
            self.content[: len(header)] = header
            self.offsets = {name: len(header) + place.start for name, place in places.items()}
            body = torch.frombuffer(self.content, dtype=torch.uint8)[len(header) :]
            self.tensors = {
                name: body[place].view(tensors[name].dtype).view(tensors[name].shape) for name, place in places.items()
            }
        for name, tensor in tensors.items():
            self.tensors[name].copy_(tensor.detach())


def write_safetensors(tensors: Tensors, path: Path) -> None:
    """Writes a safetensors file a tensor at a time. Unlike the library, it takes tensors that share memory."""
    with path.open("wb") as file:
        file.writelines(_chunks(tensors))


def safetensors_bytes(tensors: Tensors) -> bytes:
    return b"".join(_chunks(tensors))


def _chunks(tensors: Tensors) -> Iterator[Buffer]:
    header, places = _layout(tensors, {"format": "pt"})
    yield header
    for name in places:
        yield _bytes_of(computed(tensors[name]).cpu())


def _layout(tensors: Tensors, metadata: dict[str, str] | None = None) -> tuple[bytes, dict[str, slice]]:
    """Returns a safetensors file's header, and each tensor's place in what follows it, in their order."""
    entries: dict[str, Any] = {}
    size = 0
    # The widest types come first, so that every tensor is aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: (-item[1].element_size(), item[0])):
        offsets = size, size + tensor.nbytes
        entries[name] = {"dtype": _dtype_name(tensor.dtype), "shape": tensor.shape, "data_offsets": offsets}
        size += tensor.nbytes
    described = {"__metadata__": metadata, **entries} if metadata else entries
    text = json.dumps(described, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    places = {name: slice(*entry["data_offsets"]) for name, entry in entries.items()}
    return len(text).to_bytes(8, "little") + text, places


def weights_sha256(weights: Tensors) -> str:
    """Hashes the sorted names, types, shapes and bytes of tensors in host memory."""
    return weights_digest(hashed(name, weights[name]) for name in sorted(weights))


def hashed(name: str, tensor: Tensor) -> tuple[str, TensorEntry, list[Buffer]]:
    return name, entry_of(tensor.dtype, tensor.shape), [_bytes_of(tensor)]


def entry_of(dtype: torch.dtype, shape: Sequence[int]) -> TensorEntry:
    return TensorEntry(dtype=str(dtype).removeprefix("torch."), shape=list(shape))


def read_state(file: str, content: bytes) -> Tensors:
    """Leaves the weights in an index deferred, since they are only copied. Other state may be kept as it comes."""

    def is_weight(name: str) -> bool:
        is_packed = "@" in name or name.endswith("_extra_state")
        return not is_packed and (file != TASK_FILE or name.startswith(f"{HELD}."))

    return {name: tensor if is_weight(name) else computed(tensor) for name, tensor in open_tensors(content).items()}


def stored_weights(files: Mapping[str, bytes], averaged: bool, read: ReadFile = read_state) -> Tensors:
    """Reads the weights from a checkpoint's files. With `averaged`, a tensor that has an average is replaced by it."""
    weights = read(MODEL_FILE, files[MODEL_FILE])
    if averaged and AVERAGE_FILE in files:
        for name, average in read(AVERAGE_FILE, files[AVERAGE_FILE]).items():
            weights[name] = average.to(weights.get(name, average).dtype)
    return weights


def load_weights(
    model: nn.Module,
    weights: Tensors,
    device: torch.device,
    strict: bool = True,
    loaded: Container[object] = frozenset(),
) -> None:
    """Loads stored tensors, which need not include the parameters that are `loaded` already.

    Those of extra state go to the device, since the model keeps them as it gets them.
    """
    state = from_tensors(weights)
    extra = {name: item for name, item in state.items() if name not in weights or name.endswith("_extra_state")}
    if extra:
        state |= from_tensors(placed(to_tensors(extra), to_tensors(model.state_dict()), device))
    kept = {name: item for name, item in model.named_parameters(remove_duplicate=False) if item in loaded}
    load_state(model, kept | state, strict)


def load_state(module: nn.Module, state: dict[str, Any], strict: bool) -> None:
    # A module that finds no version beside its state takes that for the oldest, and may rename or drop entries.
    versioned = module.state_dict(keep_vars=True)
    versioned.clear()
    versioned.update(state)
    try:
        module.load_state_dict(versioned, strict)
    except RuntimeError as error:
        details = " ".join(str(error).split())
        raise InputError(
            f"The checkpoint does not fit the model: {details} Use the code that it was trained with, or a new run.dir."
        ) from None


@contextlib.contextmanager
def swap_weights(model: nn.Module, weights: Tensors) -> Iterator[None]:
    """Gives some of the model's tensors these values for the block, and then the values that they had."""
    own = model.state_dict() if weights else {}
    before = {name: own[name].clone() for name in weights}
    for name, tensor in weights.items():
        own[name].copy_(tensor)
    try:
        yield
    finally:
        for name, tensor in before.items():
            own[name].copy_(tensor)


def aliases(model: nn.Module) -> dict[str, list[str]]:
    """Maps each name in the model's state dict to all the names of that tensor. A tied one has several."""
    tensors = model.state_dict(keep_vars=True)
    identities = {name: id(item) if torch.is_tensor(item) else name for name, item in tensors.items()}
    names = defaultdict(list)
    for name, identity in identities.items():
        names[identity].append(name)
    return {name: names[identity] for name, identity in identities.items()}


def _bytes_of(tensor: Tensor) -> Buffer:
    values = tensor.detach().resolve_conj().reshape(-1)
    if values.stride() != (1,):
        values = values.clone(memory_format=torch.contiguous_format)
    return np.from_dlpack(values.view(torch.uint8)).data  # After `numpy()` a buffer could never be resized.


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    """Asks safetensors for its name of a dtype, such as BF16."""
    sample = safetensors.torch.save({"one": torch.zeros(1, dtype=dtype)})
    ((_, entry),) = safetensors.deserialize(sample)  # type: ignore[no-untyped-call]
    return str(entry["dtype"])
