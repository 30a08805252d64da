"""Runs a phase's loss through torch.compile.

torch compiles again for each value of a Python number, and after a few times it gives up, so a resumed process would
run other kernels than an unbroken one. Here the numbers that move with the run never reach the compiler as constants,
and what runs for a slice does not depend on the slices before it.
"""

import contextlib
import sys
import types
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from raytrain.rng import CPU
from raytrain.tasks.task import Loss, Slice

LossFunction = Callable[[Slice], Loss]

_NUMBERS = (int, float)
_FLAGS = (bool, str, type(None))
_MANY_COMPILATIONS = 8


def uses_cuda_graphs(setting: bool | str) -> bool:
    """Says whether `train.compile` replays CUDA graphs, which write each slice's gradients over the last one's."""
    return setting in ("reduce-overhead", "max-autotune")


def compile_loss(
    loss: LossFunction,
    setting: bool | str,
    exact: bool,
    module: nn.Module,
    warn: Callable[[str], None] = warnings.warn,
    blocks: list[nn.Module] | None = None,
) -> LossFunction:
    """Compiles the loss in the mode that `train.compile` names, or else in torch's default one.

    Call it before a checkpoint is loaded, since it tells the attributes that have moved by their values at this call.
    Of a sharded model the `blocks` are compiled one by one, since their weights are gathered between them.
    """
    mode = setting if isinstance(setting, str) else None
    # A kernel for shapes that vary would be tuned for the first shape that the process has seen.
    compiler = partial(torch.compile, mode=mode, dynamic=False if exact else None)
    compiled: LossFunction = _CompiledLoss(loss, module, compiler, exact, blocks)
    if exact:
        compiled = _WithoutLimit(compiled, warn)
    return _with_own_outputs(compiled) if uses_cuda_graphs(setting) else compiled


class _Attribute(NamedTuple):
    """An attribute of the task or of a module, with its value."""

    owner: Any
    name: str
    value: Any


class _CompiledLoss:
    """Runs a loss as one graph, in which the step, the epoch and each attribute that has moved are tensors.

    A loss may need their Python values, or not be one graph for another reason. Then it runs as Python, and the modules
    that it calls are compiled, as in a script with `torch.compile(model)`.
    """

    def __init__(
        self,
        loss: LossFunction,
        module: nn.Module,
        compiler: Callable[..., Any],
        exact: bool,
        blocks: list[nn.Module] | None,
    ) -> None:
        self._loss = loss
        self._is_sharded = blocks is not None
        self._blocks = set(blocks or ())
        self._exact = exact
        self._compiled_loss = compiler(_with_own_code(_call_loss))
        self._compiled_calls: dict[type, Any] = defaultdict(lambda: compiler(_with_own_code(_call_module)))
        self._compiled_forwards: dict[type, Any] = defaultdict(lambda: compiler(_with_own_code(_call_forward)))
        task = getattr(loss, "__self__", module)
        roots = nn.ModuleList(value for value in (module, task, *vars(task).values()) if isinstance(value, nn.Module))
        self._modules = list(roots.modules())[1:]
        self._around_blocks = {
            each for each in self._modules if self._blocks.intersection(each.modules())
        } - self._blocks
        self._owners = self._modules if isinstance(task, nn.Module) else [task, *self._modules]
        self._first_values = {(id(owner), name): value for owner, name, value in _plain_attributes(self._owners)}
        self._device = next((parameter.device for parameter in roots.parameters()), CPU)
        self._is_one_graph: dict[Hashable, bool] = {}

    def __call__(self, rows: Slice) -> Loss:
        attributes = _plain_attributes(self._owners)
        moved = list(filter(self._has_moved, attributes))
        case = self._case(rows, moved)
        if self._is_one_graph.get(case, not self._is_sharded):
            is_numbers = not isinstance(rows.step, Tensor)
            clock = [_hidden(number, self._device) for number in (rows.epoch, rows.step) if is_numbers]
            numbers = [(owner, name, _hidden(value, CPU)) for owner, name, value in moved if type(value) in _NUMBERS]
            try:
                if case not in self._is_one_graph:
                    _trace_with_symbols(self._loss, rows, clock, numbers)
                    self._is_one_graph[case] = True
                with torch._dynamo.error_on_graph_break(True):
                    loss: Loss = self._compiled_loss(self._loss, rows, clock, numbers, _as_tensor)
                return loss
            except Exception as error:  # A trace runs none of the loss, and a mistake in it is raised again below.
                if not _is_from_tracing(error):
                    raise
                self._is_one_graph[case] = False
            finally:
                _restore_numbers(attributes)
        with _calls_sent_to(self._call, self._modules):
            return self._loss(rows)

    def _has_moved(self, attribute: _Attribute) -> bool:
        return bool(self._first_values.get((id(attribute.owner), attribute.name), ...) != attribute.value)

    def _case(self, rows: Slice, moved: list[_Attribute]) -> Hashable:
        """Sums up what may send the loss down another path, of which an earlier trace says nothing."""
        flags = [(id(owner), name, value if type(value) in _FLAGS else ...) for owner, name, value in moved]
        shapes = [leaf.shape for leaf in tree_leaves(rows.columns) if isinstance(leaf, Tensor) and not leaf.is_nested]
        return rows.carry is None, tuple(flags), tuple(shapes) if self._exact else None

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Compiles a module unless a number that moves may reach it. Its children then get their turn."""
        if torch.compiler.is_compiling() or not self._can_compile(module, (args, kwargs)):
            return module._call_impl(*args, **kwargs)
        with _calls_sent_to(None, list(module.modules())):
            if module not in self._blocks:
                return self._compiled_calls[type(module)](module, *args, **kwargs)
            with _forward_through(self._compiled_forwards[type(module)], module):
                return module._call_impl(*args, **kwargs)

    def _can_compile(self, module: nn.Module, arguments: Any) -> bool:
        if module in self._around_blocks:
            return False
        # A checkpoint repeats its pass after the loss has returned, and must save the same tensors then.
        if torch._C._autograd._top_saved_tensors_default_hooks(False) is not None:
            return False
        moved = filter(self._has_moved, _plain_attributes(list(module.modules())))
        values = [*tree_leaves(arguments), *(attribute.value for attribute in moved)]
        return not any(type(value) in (*_NUMBERS, Slice) for value in values)


@contextlib.contextmanager
def _calls_sent_to(call: Callable[..., Any] | None, modules: list[nn.Module]) -> Iterator[None]:
    """Takes over the modules' calls for the block, where `Module.compile` would. With None they run as usual."""
    before = [module._compiled_call_impl for module in modules]
    for module in modules:
        vars(module)["_compiled_call_impl"] = partial(call, module) if call else None
    try:
        yield
    finally:
        for module, previous in zip(modules, before, strict=True):
            del vars(module)["_compiled_call_impl"]
            if previous:
                module._compiled_call_impl = previous


@contextlib.contextmanager
def _forward_through(call: Callable[..., Any], module: nn.Module) -> Iterator[None]:
    """Takes over a module's `forward` for the block, and leaves its hooks as they are."""
    before = vars(module).get("forward")
    module.forward = partial(call, module.forward)
    try:
        yield
    finally:
        del module.forward
        if before:
            module.forward = before


def _plain_attributes(owners: list[Any]) -> list[_Attribute]:
    plain = _NUMBERS + _FLAGS
    return [
        _Attribute(owner, name, value)
        for owner in owners
        for name, value in vars(owner).items()
        if type(value) in plain
    ]


def _hidden(number: float, device: torch.device) -> Tensor:
    """Puts a number where the compiler does not look. It would read a tensor without dimensions."""
    return torch.full((1,), number, dtype=torch.float64, device=device)


def _as_tensor(hidden: Tensor) -> Tensor:
    return hidden[0]


def _restore_numbers(attributes: list[_Attribute]) -> None:
    """Turns the tensors that stood for attributes back into numbers, with what the loss has done to them."""
    for owner, name, number in attributes:
        value = vars(owner).get(name)
        if type(number) in _NUMBERS and isinstance(value, Tensor) and (value.dtype, value.ndim) == (torch.float64, 0):
            result = float(value)
            vars(owner)[name] = type(number)(result) if result.is_integer() else result


def _call_loss(loss: LossFunction, rows: Slice, clock: Any, numbers: Any, reveal: Callable[[Tensor], Any]) -> Loss:
    for owner, name, number in numbers:
        setattr(owner, name, reveal(number))
    return loss(Slice(rows.columns, rows.carry, *map(reveal, clock)) if clock else rows)


def _call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def _call_forward(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _with_own_code(function: Any) -> Callable[..., Any]:
    """Copies a function with its code, by which torch keeps and counts compilations."""
    return types.FunctionType(function.__code__.replace(), function.__globals__)


class _Traced(Exception):
    """Stops a loss that was only to be traced."""


def _trace_with_symbols(*arguments: Any) -> None:
    """Traces the loss without running it, and raises if it needs the value of a number.

    Tensors alone would not show that, since `step in {10, 20}` is merely false of one. Nor can the symbols be compiled:
    torch 2.10 rounds `min(1, step / 5)` down.
    """

    def stop(*_: Any) -> None:
        raise _Traced

    trace = torch._dynamo.optimize(lambda graph, inputs: stop, nopython=True, dynamic=False)
    with contextlib.suppress(_Traced):
        trace(_with_own_code(_call_loss))(*arguments, lambda hidden: hidden.item())


def _is_from_tracing(error: Exception) -> bool:
    """Tells what the loss itself causes in every process from a failure of this one, such as a missing C++ compiler."""
    from torch._dynamo.exc import TorchDynamoException
    from torch._inductor.exc import InductorError
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    is_torchs = isinstance(error, TorchDynamoException | GuardOnDataDependentSymNode | AssertionError)
    return is_torchs and not isinstance(error, InductorError)


class _WithoutLimit:
    """Lifts torch's limit on compilations, past which a slice would run compiled or not by what came before it."""

    def __init__(self, loss: LossFunction, warn: Callable[[str], None]) -> None:
        self._loss = loss
        self._warn = warn
        self._compilations = 0

    def __call__(self, rows: Slice) -> Loss:
        counters = torch._dynamo.utils.counters["stats"]
        graphs = counters["unique_graphs"]
        with torch._dynamo.config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize):
            loss = self._loss(rows)
        if counters["unique_graphs"] > graphs:
            self._compilations += 1
            if self._compilations == _MANY_COMPILATIONS:
                self._warn(
                    f"The loss has been compiled {_MANY_COMPILATIONS} times. For equal bits, each new shape or Python "
                    "value gets kernels of its own. Pad to a few lengths, keep numbers that change in tensors, or set "
                    "train.exact=false."
                )
        return loss


def _with_own_outputs(loss: LossFunction) -> LossFunction:
    """Gives all that outlives a slice memory of its own, since each replay of a CUDA graph overwrites the last."""

    def run(rows: Slice) -> Loss:
        torch.compiler.cudagraph_mark_step_begin()
        result = loss(rows)
        outputs = {name: getattr(result, name) for name in ("total", "count", "terms", "carry")}
        return replace(result, **tree_map_only(Tensor, torch.clone, outputs))

    return run
