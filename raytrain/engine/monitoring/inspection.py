"""What TensorBoard shows of a model: its graph, and histograms of its weights and gradients."""

import contextlib
import io
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.runs.journal import Histogram
from raytrain.tasks.task import Slice, Task

_BUCKETS = 30


def histograms(model: nn.Module) -> dict[str, Histogram]:
    """The gradients are the last update's, after clipping."""
    tensors: dict[str, Tensor] = {f"weights/{name}": each for name, each in model.named_parameters()}
    tensors |= {f"gradients/{name}": each.grad for name, each in model.named_parameters() if each.grad is not None}
    values = {name: tensor.detach().float().flatten().cpu() for name, tensor in tensors.items()}
    return {name: _histogram(each) for name, each in values.items() if each.numel() and each.isfinite().all()}


def graph(task: Task, example: Slice) -> bytes:
    """The GraphDef of the first module that the task calls: the model, or else one of its parts."""
    from torch.utils.tensorboard._pytorch_graph import graph as traced_graph

    calls: list[tuple[nn.Module, tuple[Any, ...], dict[str, Any]]] = []
    with contextlib.ExitStack() as hooks:
        for module in (task.model, *task.model.children()):
            hooks.enter_context(module.register_forward_pre_hook(lambda *call: calls.append(call), with_kwargs=True))
        task.evaluate(example)
    module, arguments, options = calls[0]
    tensors = tuple(each for each in arguments if isinstance(each, Tensor))
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        return bytes(traced_graph(_Traceable(module, arguments, options), tensors)[0].SerializeToString())


class _Traceable(nn.Module):
    """A trace takes and gives only tensors."""

    def __init__(self, model: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        super().__init__()
        self.model, self._arguments, self._options = model, arguments, options

    def forward(self, *tensors: Tensor) -> Any:
        given = iter(tensors)
        outputs = self.model(
            *(next(given) if isinstance(each, Tensor) else each for each in self._arguments), **self._options
        )
        return next(each for each in torch.utils._pytree.tree_leaves(outputs) if isinstance(each, Tensor))


def _histogram(values: Tensor) -> Histogram:
    low, high = float(values.min()), float(values.max())
    counts = torch.histc(values.double(), _BUCKETS, low, high).long().tolist() if low < high else [len(values)]
    return Histogram(low=low, high=high, sum=float(values.sum()), squares=float(values.square().sum()), counts=counts)
