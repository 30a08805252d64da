"""Runs a model on tensors that have shapes and no values, and counts the bytes that real ones would take.

Unlike meta and fake tensors, these mix with real data, and read as zeros where the code branches on a value.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from raytrain.rng import CPU


class HollowTensor(Tensor):
    """Acts as a tensor of zeros on the CPU. All that is computed from one is hollow too."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _layout: Tensor

    @staticmethod
    def __new__(cls, layout: Tensor) -> "HollowTensor":
        tensor = Tensor._make_wrapper_subclass(
            cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=CPU
        )
        tensor._layout = layout
        return tensor

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"HollowTensor({tuple(self.shape)}, {self.dtype})"

    def numpy(self, *, force: bool = False) -> Any:
        return _zeros(self).numpy()

    def tolist(self) -> Any:
        return _zeros(self).tolist()

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        given: dict[int, Tensor] = {}

        def layout_of(tensor: Tensor) -> Tensor:
            layout = tensor._layout if isinstance(tensor, cls) else tensor.detach().to("meta")
            given[id(layout)] = tensor
            return layout

        layouts, options = tree_map_only(Tensor, layout_of, (args, kwargs))
        try:
            result = func(*layouts, **options | ({"device": "meta"} if "device" in options else {}))
        except (NotImplementedError, RuntimeError):  # It needs values.
            values, options = tree_map_only(cls, _zeros, (args, kwargs))
            result = func(*values, **options)
            return args[0] if result is values[0] else result
        if torch.Tag.inplace_view in func.tags:
            return return_and_correct_aliasing(func, args, kwargs, args[0])
        written = given if func._schema.is_mutable else {}
        return tree_map_only(
            Tensor, lambda layout: written[id(layout)] if id(layout) in written else cls(layout), result
        )


class Meter(TorchDispatchMode):
    """Follows the bytes of the tensors that a block makes, hollow or real."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak = 0
        self.peak_without_gradients = 0
        self._alive: dict[int, int] = {}
        self._bytes = 0
        self._gradients: dict[Tensor, int] = {}
        self._gradient_bytes = 0

    def note_gradient(self, parameter: Tensor) -> None:
        self._gradients[parameter] = parameter.nbytes
        self._gradient_bytes = sum(self._gradients.values())

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        older = set(map(id, _storages((args, kwargs))))
        for storage in _storages(result):
            if id(storage) not in older and id(storage) not in self._alive:
                self._alive[id(storage)] = storage.nbytes()
                self._bytes += storage.nbytes()
                weakref.finalize(storage, self._release, id(storage))
        self.peak = max(self.peak, self._bytes)
        self.peak_without_gradients = max(self.peak_without_gradients, self._bytes - self._gradient_bytes)
        return result

    def _release(self, key: int) -> None:
        self._bytes -= self._alive.pop(key)


class FusedAttention(TorchFunctionMode):
    """Leaves out attention's dropout. A GPU's kernel takes no memory for it, and a CPU's keeps every score."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.scaled_dot_product_attention:
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
            kwargs = {key: value for key, value in kwargs.items() if key != "dropout_p"}
        return func(*args, **kwargs)


@contextlib.contextmanager
def hollowed(model: nn.Module) -> Iterator[list[nn.Parameter]]:
    """Gives the model hollow parameters for the block."""
    twins = {
        parameter: nn.Parameter(HollowTensor(_meta(parameter)), parameter.requires_grad)
        for parameter in model.parameters()
        if parameter.layout == torch.strided
    }
    own = {module: dict(module._parameters) for module in model.modules()}
    try:
        for module, parameters in own.items():
            module._parameters.update({key: twins[each] for key, each in parameters.items() if each in twins})
        yield list(twins.values())
    finally:
        for module, parameters in own.items():
            module._parameters.update(parameters)


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _zeros(tensor: Tensor) -> Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device=CPU)


def _storages(values: Any) -> list[torch.UntypedStorage]:
    made = [leaf for leaf in tree_leaves(values) if type(leaf) in (Tensor, nn.Parameter, HollowTensor)]
    dense = [tensor for tensor in made if tensor.layout == torch.strided and not tensor.is_meta]
    return [(tensor._layout if isinstance(tensor, HollowTensor) else tensor).untyped_storage() for tensor in dense]
