"""A safetensors file in host memory, which a save copies straight into.

The library would copy the tensors twice more while it holds the GIL, which stalls the training thread.
"""

import functools
import json

import safetensors.torch
import torch

from raytrain.engine.checkpoint.weights import Tensors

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
