"""Tensors that hold no memory, only a recipe for their values, so that a model of any size can be built on any machine.

A constructor's draws, a file's bytes, a cast and a copy all become recipes. So the code that builds, loads, merges and
exports a whole model does the same for a large one, with one tensor in memory at a time, and gives the same numbers.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from raytrain.heap import return_freed_memory
from raytrain.rng import CPU

ALL = slice(None)
SMALLEST = 1 << 14
"""A new tensor with fewer numbers than this is simply made."""

Recipe = Callable[[slice], Tensor]
"""Computes some rows of a tensor, in new memory."""

_LARGE_BYTES = 1 << 20
_aten = torch.ops.aten
_OVERWRITES = (_aten.normal_, _aten.uniform_, _aten.fill_, _aten.zero_, _aten.copy_)
_COPIES = (_aten.clone, _aten._to_copy)
_FACTORIES: dict[Any, Callable[[Tensor], Tensor]] = {
    torch.empty: lambda tensor: tensor,
    torch.zeros: lambda tensor: tensor,
    torch.ones: lambda tensor: tensor.fill_(1),
    torch.rand: lambda tensor: tensor.uniform_(),
    torch.randn: lambda tensor: tensor.normal_(),
}


@dataclass(frozen=True)
class _Value:
    """Is a deferred tensor as it was at one moment: a view of what a recipe gives. Both layouts are meta tensors."""

    recipe: Recipe
    base: Tensor
    view: Tensor

    @property
    def is_base(self) -> bool:
        return _layout(self.view) == _layout(self.base)

    def compute(self, rows: slice = ALL) -> Tensor:
        _make_room(self.base)
        if self.is_base:
            return self.recipe(rows)
        return _rows(self.within(self.compute_base()), rows)

    def compute_base(self) -> Tensor:
        values = self.recipe(ALL)
        return values if _layout(values) == _layout(self.base) else _like(self.base).copy_(values)

    def within(self, base: Tensor) -> Tensor:
        view = self.view
        return base.new_empty(0, dtype=view.dtype).set_(
            base.untyped_storage(), view.storage_offset(), view.shape, view.stride()
        )


@dataclass
class _Storage:
    """Holds the recipe that a deferred tensor and its views share. A write replaces it."""

    recipe: Recipe
    base: Tensor


class DeferredTensor(Tensor):
    """Acts as a tensor on the CPU, and computes its values for each operation that needs them.

    Views, writes, and operations that only make one weight of others are recorded instead.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _storage: _Storage
    _view: Tensor

    @staticmethod
    def __new__(cls, storage: _Storage, view: Tensor) -> "DeferredTensor":
        tensor = Tensor._make_wrapper_subclass(
            cls, view.shape, view.stride(), view.storage_offset(), dtype=view.dtype, device=CPU
        )
        tensor._storage = storage
        tensor._view = view
        return tensor

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"DeferredTensor({tuple(self.shape)}, {self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = DeferredTensor(copy.copy(self._storage), self._view)
        is_parameter = isinstance(self, nn.Parameter)
        return nn.Parameter(twin, self.requires_grad) if is_parameter else twin

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if not isinstance(values, DeferredTensor):
            values = _held(values)
        torch._C.TensorBase.data.__set__(self, values)  # type: ignore[attr-defined]
        self._storage = values._storage
        self._view = values._view

    def numpy(self, *, force: bool = False) -> Any:
        array = computed(self).numpy()
        array.flags.writeable = False  # A write would not reach the tensor.
        return array

    def tolist(self) -> Any:
        return computed(self).tolist()

    def _value(self) -> _Value:
        return _Value(self._storage.recipe, self._storage.base, self._view)

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in func.tags:
            if func.overloadpacket in (_aten.resize_, _aten.resize_as_, _aten.set_):
                raise NotImplementedError(f"{func} cannot give a deferred tensor other memory.")
            args[0]._view = func(args[0]._view.detach(), *args[1:], **kwargs)
            return return_and_correct_aliasing(func, args, kwargs, args[0])
        if func.is_view and isinstance(args[0], cls):
            views = func(args[0]._view, *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda view: cls(args[0]._storage, view), views)
        if func._schema.is_mutable:
            return _write(func, args, kwargs)
        if (result := _derive(func, args, kwargs)) is not None:
            return result
        args, kwargs = tree_map_only(cls, computed, (args, kwargs))
        return func(*args, **kwargs)


class DeferringMode(TorchFunctionMode):
    """Makes the large tensors that a block creates deferred. The generators move as they would without it."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_plain = kwargs.keys() <= {"size", "dtype", "device", "requires_grad"}
        if func in _FACTORIES and is_plain and torch.device(kwargs.get("device") or torch.get_default_device()) == CPU:
            layout = func(*args, **kwargs | {"device": "meta", "requires_grad": False})
            if layout.numel() >= SMALLEST and layout.is_floating_point():
                zeros = deferred(layout, lambda rows: _like(_rows(layout, rows)).zero_())
                return _FACTORIES[func](zeros).requires_grad_(kwargs.get("requires_grad", False))
        return func(*args, **kwargs)


def deferred(layout: Tensor, recipe: Recipe) -> DeferredTensor:
    """Makes a tensor with the shape, strides and type of one on the meta device."""
    return DeferredTensor(_Storage(recipe, layout), layout)


def computed(tensor: Tensor, rows: slice = ALL) -> Tensor:
    """Returns the values of some rows of any tensor. Of a stored one, only those rows are read."""
    return tensor._value().compute(rows) if isinstance(tensor, DeferredTensor) else _rows(tensor.detach(), rows)


def replacing(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Returns `change(tensor)`, which must keep its shape and type. For a deferred tensor that is deferred too."""
    if not isinstance(tensor, DeferredTensor):
        return change(tensor)
    before = tensor._value()
    layout = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return deferred(layout, lambda rows: _rows(change(before.compute()), rows))


def memory_of(tensor: Tensor) -> int:
    """Identifies the memory that any dense tensor shares with its views."""
    return id(tensor._storage) if isinstance(tensor, DeferredTensor) else tensor.untyped_storage()._cdata


def is_deferring() -> bool:
    """Whether this code runs under DeferringMode."""
    return isinstance(torch.empty(SMALLEST, device=CPU), DeferredTensor)


def assign(tensor: Tensor, values: Tensor) -> None:
    """Gives any tensor other memory, of any shape and on any device. It stays the same object, with its attributes."""
    values = values.detach().requires_grad_(tensor.requires_grad)
    if isinstance(tensor, DeferredTensor):
        is_parameter = vars(tensor).pop("_is_param", False)
        del tensor._storage, tensor._view
        tensor.__class__ = nn.Parameter if is_parameter else Tensor  # type: ignore[assignment]
    torch._C._swap_tensor_impl(tensor, values)  # `swap_tensors` refuses a weight that an LSTM has a weak reference to.


def _write(func: Any, args: Any, kwargs: Any) -> Any:
    """Records a write to a deferred tensor. Any other is made now, and a deferred target then keeps its memory."""
    arguments = func._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write]
    target = args[0]
    if len(written) == 1 and written[0] is target and isinstance(target, DeferredTensor):
        target._storage.recipe = _after_write(target._value(), func, args[1:], kwargs)
        return target
    targets = [tensor for tensor in tree_leaves(written) if isinstance(tensor, DeferredTensor)]
    bases = {id(tensor._storage): tensor._value().compute_base() for tensor in targets}

    def real(tensor: DeferredTensor) -> Tensor:
        base = bases.get(id(tensor._storage))
        return computed(tensor) if base is None else tensor._value().within(base)

    args, kwargs = tree_map_only(DeferredTensor, real, (args, kwargs))
    result = func(*args, **kwargs)
    for tensor in targets:
        tensor._storage.recipe = _held(bases[id(tensor._storage)])._storage.recipe
    return result


def _after_write(before: _Value, func: Any, args: Any, kwargs: Any) -> Recipe:
    """Returns the recipe for what an in-place operation leaves. A draw is made once now, to move its generator."""
    layout = before.base
    overwrites = before.is_base and func.overloadpacket in _OVERWRITES
    state = None
    if torch.Tag.nondeterministic_seeded in func.tags:
        state = (kwargs.get("generator") or torch.default_generator).get_state()
        _make_room(layout)
        func(before.within(_like(layout)), *args, **kwargs)
        kwargs = kwargs | {"generator": None}
    inputs = tree_map_only(Tensor, _kept, (args, kwargs))
    if overwrites and func.overloadpacket is _aten.copy_ and args[0].shape == layout.shape:
        source = inputs[0][0]
        return lambda rows: source.compute(rows).to(layout.dtype)
    earlier = None if overwrites else before
    place = _Value(lambda _: layout, layout, before.view)  # It lets go of a recipe that has been overwritten.

    def recipe(rows: slice) -> Tensor:
        base = earlier.compute_base() if earlier else _like(layout)
        others, options = tree_map_only(_Value, _Value.compute, inputs)
        if state is not None:
            options["generator"] = torch.Generator().set_state(state)
        func(place.within(base), *others, **options)
        return _rows(base, rows)

    return recipe


def _derive(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    """Records an operation that makes a weight of deferred ones alone. Returns None for any other."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and leaf.ndim]
    if not tensors or not all(isinstance(tensor, DeferredTensor) for tensor in tensors):
        return None
    if torch.Tag.nondeterministic_seeded in func.tags or torch.device(kwargs.get("device") or CPU) != CPU:
        return None
    on_meta, options = tree_map_only(DeferredTensor, lambda tensor: tensor._view, (args, kwargs))
    try:
        layout = func(*on_meta, **options | ({"device": "meta"} if "device" in options else {}))
    except (NotImplementedError, RuntimeError):  # Its result's shape depends on the values.
        return None
    if not isinstance(layout, Tensor) or not layout.is_floating_point():
        return None
    if layout.numel() < max(tensor.numel() for tensor in tensors):
        return None
    inputs = tree_map_only(DeferredTensor, DeferredTensor._value, (args, kwargs))
    is_copy = func.overloadpacket in _COPIES

    def recipe(rows: slice) -> Tensor:
        values, options = tree_map_only(_Value, lambda value: value.compute(rows if is_copy else ALL), inputs)
        return _rows(func(*values, **options), ALL if is_copy else rows)

    return deferred(layout, recipe)


def _make_room(layout: Tensor) -> None:
    """Small objects settle in the gaps that earlier tensors have left, so the heap would grow with every large one."""
    if layout.nbytes >= _LARGE_BYTES:
        return_freed_memory()


def _kept(tensor: Tensor) -> _Value:
    """Returns what a tensor is now, which later writes do not change."""
    return (tensor if isinstance(tensor, DeferredTensor) else _held(tensor.detach().to(CPU, copy=True)))._value()


def _held(values: Tensor) -> DeferredTensor:
    return deferred(torch.empty_like(values, device="meta"), lambda rows: _rows(values.detach(), rows).clone())


def _rows(tensor: Tensor, rows: slice) -> Tensor:
    return tensor if rows == ALL else tensor[rows]


def _like(layout: Tensor) -> Tensor:
    return torch.empty_strided(layout.shape, layout.stride(), dtype=layout.dtype, device=CPU)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
