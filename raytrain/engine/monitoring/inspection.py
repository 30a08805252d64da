"""What TensorBoard shows of a model: its graph, and histograms of its weights and gradients."""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from raytrain.models.lora import is_base
from raytrain.optim.gradients import real_values
from raytrain.runs.journal import Histogram
from raytrain.tasks.task import Slice, Task

_BUCKETS = 30


def inspected(model: nn.Module, whole: Callable[[Tensor, Tensor], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights, and the last update's gradients after clipping. `whole` gathers one, given its parameter."""
    parameters = model.named_parameters()
    weights = {name: weight for name, weight in parameters if not nn.parameter.is_lazy(weight) and not is_base(weight)}
    for name, weight in weights.items():
        yield f"weights/{name}", whole(weight, weight)
    for name, weight in weights.items():
        if weight.grad is not None:
            yield f"gradients/{name}", whole(weight, weight.grad)


def histograms(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Histogram]:
    """Describes each finite tensor. Of a sparse one it counts the stored values, and of a complex one both parts."""
    result = {}
    for name, tensor in tensors:
        values = real_values(tensor.detach()).cpu().double().flatten()
        if values.numel() and values.isfinite().all():
            result[name] = _histogram(values)
    return result


def graph(task: Task, example: Slice) -> bytes:
    """Traces the first module that the task calls, which is the model or one of its children, into a GraphDef."""
    with _buffers_kept(task.model):
        return _trace(task, example)


@contextlib.contextmanager
def _buffers_kept(model: nn.Module) -> Iterator[None]:
    """Lends the model copies of its buffers. Each attempt traces anew, so a change to them would spoil a resume."""
    originals = [(layer, dict(layer._buffers.items())) for layer in model.modules()]
    for layer, buffers in originals:
        for name, buffer in buffers.items():
            if buffer is not None and not nn.parameter.is_lazy(buffer):
                layer._buffers[name] = buffer.clone()
    try:
        yield
    finally:
        for layer, buffers in originals:
            for name, buffer in buffers.items():
                layer._buffers[name] = buffer


def _trace(task: Task, example: Slice) -> bytes:
    from torch.utils.tensorboard._pytorch_graph import graph as trace

    calls: list[tuple[Any, ...]] = []
    with contextlib.ExitStack() as hooks:
        for module in (task.model, *task.model.children()):
            hooks.enter_context(module.register_forward_pre_hook(lambda *call: calls.append(call), with_kwargs=True))
        task.evaluate(example)
    if not calls:
        raise ValueError("the task calls neither the model nor one of its children")
    module, args, kwargs = calls[0]
    tensors = tuple(arg for arg in args if isinstance(arg, Tensor))
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        graph_def, _ = trace(_Traceable(module, args, kwargs).eval(), tensors)
    return bytes(graph_def.SerializeToString())


class _Traceable(nn.Module):
    """Repeats a recorded call of a module, but takes only its tensors and returns only one, as a trace requires."""

    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.model = model
        self._args = args
        self._kwargs = kwargs

    def forward(self, *tensors: Tensor) -> Any:
        given = iter(tensors)
        args = [next(given) if isinstance(arg, Tensor) else arg for arg in self._args]
        outputs = self.model(*args, **self._kwargs)
        return next(leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor))


def _histogram(values: Tensor) -> Histogram:
    low, high = map(float, values.aminmax())
    counts = torch.histc(values, _BUCKETS, low, high).long().tolist() if low < high else [len(values)]
    return Histogram(low=low, high=high, sum=float(values.sum()), squares=float(values.square().sum()), counts=counts)
