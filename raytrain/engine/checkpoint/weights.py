"""A model's tensors: loading them, laying averages over them, and naming them by a digest."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Iterator, Mapping

import safetensors.torch
import torch
from torch import Tensor, nn

from raytrain.errors import InputError

MODEL_FILE = "model.safetensors"
AVERAGE_FILE = "average.safetensors"

Tensors = dict[str, Tensor]


def stored_weights(files: Mapping[str, bytes], averaged: bool) -> Tensors:
    """From a checkpoint's files. Tensors that have no average are taken as they are."""
    weights = safetensors.torch.load(files[MODEL_FILE])
    return weights | safetensors.torch.load(files[AVERAGE_FILE]) if averaged and AVERAGE_FILE in files else weights


def load_weights(model: nn.Module, weights: Tensors) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            f"The checkpoint does not fit the model: {' '.join(str(error).split())} "
            "Use the code that it was trained with, or a new run.dir."
        ) from None


def aliases(model: nn.Module) -> dict[str, list[str]]:
    """For each stored name, all the names of that tensor. A tied one has several."""
    names: dict[int, list[str]] = {}
    tensors = model.state_dict(keep_vars=True)
    for name, tensor in tensors.items():
        names.setdefault(id(tensor), []).append(name)
    return {name: names[id(tensor)] for name, tensor in tensors.items()}


@contextlib.contextmanager
def replaced(model: nn.Module, tensors: Tensors) -> Iterator[None]:
    """The model has these values during the block, and afterwards those that it had."""
    own = model.state_dict() if tensors else {}
    before = {name: own[name].clone() for name in tensors}
    for name, tensor in tensors.items():
        own[name].copy_(tensor)
    try:
        yield
    finally:
        for name, tensor in before.items():
            own[name].copy_(tensor)


def weights_sha256(weights: Tensors) -> str:
    """A digest of the sorted names, types, shapes and bytes."""
    digest = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


_ALIGNMENT = 8


class TensorFile:
    """The memory is kept for the next save: fresh pages take several times as long to fill."""

    def __init__(self) -> None:
        self.content, self._header = bytearray(), b""
        self.tensors: Tensors = {}
        """Views of the content."""

    def fill(self, tensors: Tensors) -> None:
        # The widest types come first, so that every tensor is aligned.
        names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))
        entries, places, end = {}, {}, 0
        for name in names:
            start, end = places[name] = end, end + tensors[name].nbytes
            dtype, shape = _type_name(tensors[name].dtype), list(tensors[name].shape)
            entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        header = json.dumps(entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % _ALIGNMENT)
        if (header := len(header).to_bytes(8, "little") + header) != self._header:
            self.content, self._header = bytearray(len(header) + end), header
            self.content[: len(header)] = header
            body = torch.frombuffer(self.content, dtype=torch.uint8)[len(header) :]
            self.tensors = {
                name: body[slice(*places[name])].view(tensors[name].dtype).view(tensors[name].shape) for name in names
            }
        for name in names:
            self.tensors[name].copy_(tensors[name].detach())


@functools.cache
def _type_name(dtype: torch.dtype) -> str:
    sample = safetensors.torch.save({"one": torch.zeros(1, dtype=dtype)})
    ((_, described),) = safetensors.deserialize(sample)  # type: ignore[no-untyped-call]
    return str(described["dtype"])
