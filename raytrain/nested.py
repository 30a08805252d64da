"""Converts nested state to named tensors and a JSON layout, so that it can be stored without a pickle."""

import json
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raytrain.deferred import DeferredTensor, computed

Tensors = dict[str, Tensor]

_LAYOUT = "@layout"
_PART = "@/"
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}


class UnsavableError(TypeError):
    """Says that some state holds an object that only a pickle could store."""


def pack(state: Any, name: str, numbers: bool = True) -> tuple[str, Tensors]:
    """Returns the layout of `state`, and its tensors under their paths. They are all of kinds that safetensors takes.

    `numbers` allows plain numbers, strings and arrays beside the tensors. `name` says in an error whose state it is.
    """
    packer = _Packer(name, numbers)
    return json.dumps(packer.layout(state, ())), packer.tensors


def unpack(layout: str, tensors: Mapping[str, Tensor]) -> Any:
    """Rebuilds the state that `pack` took apart."""
    builders: dict[str, Callable[[Any], Any]] = {
        "tensor": tensors.__getitem__,
        "complex": lambda pairs: torch.view_as_complex(pairs.contiguous()),
        "sparse": lambda parts: _sparse_tensor(*parts),
        "value": lambda value: value,
        "bytes": _as_bytes,
        "array": lambda parts: np.frombuffer(parts[0], parts[1]).reshape(parts[2]).copy(),
        "dtype": lambda name: vars(torch)[name],
        "dict": dict,
        "ordered": OrderedDict,
        "counter": Counter,
        "default": lambda parts: defaultdict(_FACTORIES[parts[0]], parts[1]),
        "list": list,
        "tuple": tuple,
        "set": set,
        "deque": lambda parts: deque(*parts),
    }

    def build(node: dict[str, Any]) -> Any:
        ((kind, content),) = node.items()
        return builders[kind](content)

    return json.loads(layout, object_hook=build)


def to_tensors(state: Mapping[str, Any]) -> Tensors:
    """Turns a state dict into plain tensors. Those that it has keep their names, and any other entry is packed.

    The entry NAME then becomes NAME@layout, which holds JSON as bytes, and a NAME@/PATH for each tensor in it.
    """
    tensors = {}
    for name, item in state.items():
        if is_plain(item):
            tensors[name] = item
        else:
            layout, parts = pack(item, name)
            tensors[name + _LAYOUT] = _as_tensor(layout.encode())
            tensors |= {name + _PART + path: part for path, part in parts.items()}
    return tensors


def from_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Rebuilds the state dict that `to_tensors` was given."""
    state: dict[str, Any] = {}
    parts: dict[str, Tensors] = defaultdict(dict)
    for key, tensor in tensors.items():
        name, is_part, path = key.partition(_PART)
        if is_part:
            parts[name][path] = computed(tensor) if isinstance(tensor, DeferredTensor) else tensor
        elif not key.endswith(_LAYOUT):
            state[key] = tensor
    for key, tensor in tensors.items():
        if key.endswith(_LAYOUT) and _PART not in key:
            name = key.removesuffix(_LAYOUT)
            state[name] = unpack(_as_bytes(tensor).decode(), parts[name])
    return state


def placed(tensors: Mapping[str, Tensor], like: Mapping[str, Tensor], device: torch.device) -> Tensors:
    """Copies each tensor to where the one of its name in `like` is, or else to `device`."""
    return {
        name: tensor.detach().to(like[name].device if name in like else device, copy=True).contiguous()
        for name, tensor in tensors.items()
    }


def is_plain(item: Any) -> bool:
    """Returns whether this is a tensor that safetensors stores as it is."""
    if not isinstance(item, Tensor) or item.layout != torch.strided or item.is_quantized:
        return False
    return not item.is_complex() or item.dtype == torch.complex64


class _Packer:
    """Walks nested state, and collects its tensors."""

    def __init__(self, name: str, numbers: bool) -> None:
        self.tensors: Tensors = {}
        self._name = name
        self._numbers = numbers

    def layout(self, item: Any, path: tuple[str, ...]) -> Any:
        if isinstance(item, Tensor) and not item.is_quantized:
            return self._tensor(item, path)
        if isinstance(item, Mapping):
            return self._mapping(item, path)
        if isinstance(item, list | tuple | deque):
            parts = [self.layout(value, (*path, str(index))) for index, value in enumerate(item)]
            if isinstance(item, deque):
                return {"deque": [parts, item.maxlen]}
            return {"list" if isinstance(item, list) else "tuple": parts}
        if item is None:
            return {"value": None}
        if self._numbers and (layout := self._value(item, path)):
            return layout
        allowed = "tensors and numbers" if self._numbers else "tensors"
        kind = "quantized tensor" if isinstance(item, Tensor) else type(item).__name__
        raise UnsavableError(
            f"{self._name} holds a {kind} at {'/'.join(path) or 'its top'}, which cannot be saved. "
            f"Use {allowed}, in dicts, lists and tuples."
        )

    def _tensor(self, tensor: Tensor, path: tuple[str, ...]) -> Any:
        if is_plain(tensor):
            key = "/".join(path)
            while key in self.tensors:  # Two paths can read the same, as those of the keys 0 and "0" do.
                key += "'"
            self.tensors[key] = tensor
            return {"tensor": key}
        if tensor.layout == torch.strided:
            return {"complex": self._tensor(torch.view_as_real(tensor.resolve_conj()), path)}
        in_blocks = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
        block = tensor.values().shape[1:3] if in_blocks else None
        entries = tensor.detach().to_sparse_coo()
        indices = self._tensor(entries._indices(), (*path, "indices"))
        values = self._tensor(entries._values(), (*path, "values"))
        layout = str(tensor.layout).removeprefix("torch.")
        return {"sparse": [indices, values, tensor.shape, entries.is_coalesced(), layout, block]}

    def _mapping(self, mapping: Mapping[Any, Any], path: tuple[str, ...]) -> Any:
        items = [
            [key if isinstance(key, str | int) else self.layout(key, path), self.layout(value, (*path, str(key)))]
            for key, value in mapping.items()
        ]
        for name, factory in _FACTORIES.items():
            if isinstance(mapping, defaultdict) and mapping.default_factory is factory:
                return {"default": [name, {"dict": items}]}
        if isinstance(mapping, Counter | OrderedDict):
            return {"counter" if isinstance(mapping, Counter) else "ordered": {"dict": items}}
        return {"dict": items}

    def _value(self, item: Any, path: tuple[str, ...]) -> Any:
        if isinstance(item, str | int | float | np.generic):
            return {"value": item.item() if isinstance(item, np.generic) else item}
        if isinstance(item, set):
            return {"set": [self.layout(member, path) for member in sorted(item, key=repr)]}
        if isinstance(item, bytes):
            return {"bytes": self._tensor(_as_tensor(item), path)}
        if isinstance(item, np.ndarray) and not item.dtype.hasobject and not item.dtype.fields:
            return {"array": [self._value(item.tobytes(), path), item.dtype.str, item.shape]}
        if isinstance(item, torch.dtype):
            return {"dtype": str(item).removeprefix("torch.")}
        return None


def _sparse_tensor(
    indices: Tensor, values: Tensor, shape: list[int], is_coalesced: bool, layout: str, block: list[int] | None
) -> Tensor:
    entries = torch.sparse_coo_tensor(indices, values, shape, is_coalesced=is_coalesced, check_invariants=True)
    return entries if layout == "sparse_coo" else entries.to_sparse(layout=vars(torch)[layout], blocksize=block)


def _as_tensor(content: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(content, np.uint8).copy())


def _as_bytes(tensor: Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()
