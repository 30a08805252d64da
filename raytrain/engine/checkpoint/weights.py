"""A model's tensors: loading them, laying averages over them, and naming them by a digest."""

import contextlib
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
