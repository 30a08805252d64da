"""Reads the gradients of an update, whatever their type and layout, and measures, divides and clips them."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Gradients:
    """Holds the numbers of one update's gradients. A change to them changes each parameter's `grad`."""

    values: list[Tensor]
    """Real, dense views: of a sparse gradient its stored values, and of a complex one its two parts."""
    dtypes: set[torch.dtype]
    regular: bool
    """Whether each gradient is real, and lies in memory without gaps and just as its parameter and its state do."""
    whole_norms: Callable[[], Tensor] | None = None
    """Measures each gradient as a whole, where this rank has only some of its rows."""

    def norm(self) -> Tensor:
        """Returns the norm of all together, in fp32 or wider, since that of a summed gradient overflows fp16."""
        dtype = functools.reduce(torch.promote_types, self.dtypes, torch.float32)
        norms = (
            self.whole_norms() if self.whole_norms else torch.stack(torch._foreach_norm(self.values, 2, dtype=dtype))
        )
        total: Tensor = torch.linalg.vector_norm(norms)
        return total.to(dtype)

    def clip_each(self, kind: str, limit: float) -> None:
        """Limits each single value, or the norm of each tensor."""
        if kind == "value":
            for values in self.values:
                values.clamp_(-limit, limit)
            return
        norms = self.whole_norms() if self.whole_norms else map(_norm, self.values)
        for values, norm in zip(self.values, norms, strict=True):
            values.mul_((limit / (norm + 1e-6)).clamp(max=1))


class GradientReader:
    """Gives each gradient its parameter's layout, on which a fused kernel relies and a norm's rounding depends."""

    def __init__(self, parameters: Iterable[Tensor], takes_sparse: Callable[[Tensor], bool], copies: bool) -> None:
        """A sparse gradient is made dense unless `takes_sparse` holds. With `copies`, each gets memory of its own."""
        self._first_strides = [(parameter, _dense_strides(parameter)) for parameter in parameters]
        self._takes_sparse = takes_sparse
        self._copies = copies

    def read(self) -> Gradients:
        values = []
        regular = True
        for parameter, strides in self._first_strides:
            gradient = parameter.grad
            if gradient is None:
                continue
            if gradient.layout is not torch.strided:
                if self._takes_sparse(parameter):
                    parameter.grad = gradient.coalesce().clone() if gradient.is_sparse else gradient.clone()
                    values.append(real_values(parameter.grad))
                    regular = False
                    continue
                gradient = gradient.to_dense()
                parameter.grad = gradient
            is_plain = parameter.stride() == strides and not gradient.is_complex()
            if self._copies or not is_plain or gradient.stride() != strides:
                gradient = torch.empty_like(parameter, dtype=gradient.dtype).copy_(gradient)
                parameter.grad = gradient
            values.append(gradient if is_plain else real_values(gradient))
            regular = regular and is_plain and gradient.dtype is parameter.dtype
        return Gradients(values, {tensor.dtype for tensor in values}, regular)


def whole_shape(parameter: Tensor) -> torch.Size:
    """Returns a parameter's shape in the whole model. Of a sharded one, a rank holds only some rows."""
    return vars(parameter).get("whole_shape") or parameter.shape


def real_values(tensor: Tensor) -> Tensor:
    """Returns the numbers that a tensor stores, as a real and dense tensor. It is a view wherever it can be."""
    if tensor.layout is not torch.strided:
        tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def divide(tensors: list[Tensor], divisor: Tensor) -> None:
    """Divides in place. Narrow types go through fp32, since they cannot hold a divisor such as 100,000."""
    wide = []
    for tensor in tensors:
        if tensor.itemsize < 4:
            tensor.copy_(tensor.float() / divisor)
        else:
            wide.append(tensor)
    if wide:
        torch._foreach_div_(wide, divisor)


def unscale(gradients: list[Tensor], optimizer: torch.optim.Optimizer) -> Tensor | float:
    """Does to the gradients what a fused kernel would, by the tensors that GradScaler's protocol puts on an optimizer.

    Returns 1, or 0 if the update is to be skipped. The gradients are then zeros.
    """
    found_inf: Tensor | None = getattr(optimizer, "found_inf", None)
    if found_inf is None:
        return 1.0
    divide(gradients, vars(optimizer)["grad_scale"])
    skips = found_inf != 0
    for gradient in gradients:
        gradient.masked_fill_(skips, 0)
    return 1 - found_inf


def _norm(values: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
    return norm


def _dense_strides(tensor: Tensor) -> tuple[int, ...] | None:
    """Returns the strides of a tensor that fills a block of memory, in any order of its dimensions."""
    if tensor.layout is not torch.strided:
        return None
    filled = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            if stride != filled:
                return None
            filled *= size
    return tensor.stride()
