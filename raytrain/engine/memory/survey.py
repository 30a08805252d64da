"""Builds a task without memory for its weights, and measures what it holds and what one slice takes."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from raytrain.engine.assembly import TrainingSpec
from raytrain.engine.blocks import blocks_of
from raytrain.engine.building import build_batches, build_freezer, build_optimizer, build_task
from raytrain.engine.checkpoint.frozen import FrozenWeights
from raytrain.engine.lazy import initialize_lazy_modules, sample_rows
from raytrain.engine.memory.hollow import FusedAttention, Meter, hollowed
from raytrain.engine.progress import STATE_FILE, Progress, architecture_in
from raytrain.engine.runtime import Runtime
from raytrain.engine.sharding.casts import casts_repeated
from raytrain.engine.sharding.layout import gathered_blocks, require_shardable, sharded_parameters
from raytrain.engine.step.activation_checkpointing import recompute_blocks
from raytrain.engine.step.clock import Clock
from raytrain.engine.step.single_row import single_row_batch_norm
from raytrain.engine.step.snapshot import MutableState, Snapshot
from raytrain.engine.step.transfer import on_device
from raytrain.errors import InputError
from raytrain.optim.schedules import Span
from raytrain.rng import CPU, generators_restored
from raytrain.tasks.modules import TaskModules
from raytrain.tasks.task import Phase, Slice

_SAMPLED_BATCHES = 32
_FOREVER = 2**62


class Pass(NamedTuple):
    """Holds the most bytes that one slice's forward and backward pass has at once, beside the weights."""

    activations: int
    with_gradients: int


class Size(NamedTuple):
    """Counts some tensors' bytes, apart by whether sharding would cut them."""

    cut: int
    whole: int

    def on(self, ranks: int) -> int:
        return self.cut // ranks + self.whole


class Survey:
    """Knows the sizes of a task's state. The runtime's device may be a GPU that this machine does not have."""

    def __init__(self, spec: TrainingSpec, files: dict[str, bytes], runtime: Runtime) -> None:
        config = spec.config
        self.config = config
        self.runtime = runtime
        self._spec = spec
        frozen = FrozenWeights(spec.frozen, runtime.base_dtype)
        with generators_restored():
            task = build_task(config, spec.dataset.schema, CPU, architecture_in(files), frozen.load_base, defers=True)
            self._batches = build_batches(config, task, spec.dataset)
            initialize_lazy_modules(config, task, spec.dataset, self._batches, CPU)
        self._modules = modules = TaskModules(task)
        frozen.load(modules)
        self._cut = set(sharded_parameters(modules).values())
        self._freezer = build_freezer(config, task)
        self._moment = max((0, _FOREVER), key=lambda moment: self._freezer.trained_count(moment, moment))
        trained = {phase.name: self._trained_in(phase) for phase in task.phases()}
        averaged = [name for name in trained if config.optimizer.for_phase(name).average]
        tensors = [*modules.parameters(), *modules.buffers()]
        of_model = set(task.model.parameters())
        self.parameters = sum(each.numel() for each in modules.parameters() if each in of_model or each not in frozen)
        start = Progress.model_validate_json(files[STATE_FILE]) if STATE_FILE in files else None
        self.trained_parameters = self._freezer.trained_count(*((start.step, start.epochs_done) if start else (0, 0)))
        self.weights = self._size(tensors)
        self.saved_weights = self._size(each for each in tensors if each not in frozen)
        self.trained = self._size(each for parameters in trained.values() for each in parameters.values())
        self.optimizer = self._size(each for name in trained for each in self._optimizer_state(name, trained[name]))
        self.average = self._size(each for name in averaged for each in self._freezer.parameters[name].values())
        self.checkpoint = Size(*map(sum, zip(self.saved_weights, self.optimizer, self.average, strict=True)))
        blocks = gathered_blocks(modules)
        self.largest_block = max((self._size(block.parameters()).cut for block in blocks), default=0)
        """It and the rest outside of all blocks are what a sharded model gathers."""
        self.outside_blocks = self._size(self._cut - set(nn.ModuleList(blocks).parameters())).cut
        self.has_blocks = any(True for _ in blocks_of(task.model))
        self.slice_pass = functools.cache(self._slice_pass)

    def on(self, runtime: Runtime) -> "Survey":
        """Returns the same for another device."""
        if runtime == self.runtime:
            return self
        other = copy.copy(self)
        other.runtime = runtime
        other.slice_pass = functools.cache(other._slice_pass)
        return other

    def can_shard(self) -> bool:
        with contextlib.suppress(InputError):
            require_shardable(self.config, self._modules)
            return self.config.sharding_obstacle() is None
        return False

    def _slice_pass(self, rows: int, recomputes: bool, is_sharded: bool) -> Pass | None:
        """Tries the largest slice among the first batches. Returns None if the task cannot run without values."""
        columns = sample_rows(self.config, self._spec.dataset, self._batches, rows, _SAMPLED_BATCHES)
        snapshot = Snapshot(MutableState(self._modules, CPU))
        try:
            with (
                self._recomputing(recomputes),
                casts_repeated(self.runtime.precision) if is_sharded else contextlib.nullcontext(),
                generators_restored(),
                warnings.catch_warnings(action="ignore"),
            ):
                meters = [self._run(phase, on_device(columns, CPU)) for phase in self._modules.task.phases()]
        except Exception:  # The user's code may raise anything when all its numbers are zero.
            return None
        finally:
            snapshot.restore()
        return Pass(max(meter.peak_without_gradients for meter in meters), max(meter.peak for meter in meters))

    def _run(self, phase: Phase, columns: object) -> Meter:
        meter = Meter()
        clock = Clock(self._modules.task, CPU).at()
        is_gpu = self.runtime.device.type == "cuda"
        with (
            self._freezer.applied(phase.name, self._moment, self._moment),
            hollowed(self._modules) as parameters,
            FusedAttention() if is_gpu else contextlib.nullcontext(),
            single_row_batch_norm(),
            meter,
        ):
            for parameter in parameters:
                if parameter.requires_grad:
                    parameter.register_post_accumulate_grad_hook(meter.note_gradient)
            with self.runtime.autocast(CPU):
                total = phase.loss(Slice(columns, None, *clock)).total
            if total.requires_grad:
                total.backward()
        return meter

    @contextlib.contextmanager
    def _recomputing(self, recomputes: bool) -> Iterator[None]:
        model = self._modules.model
        with contextlib.ExitStack() as undo:
            if recomputes:
                for block in blocks_of(model):
                    undo.callback(setattr, block, "forward", block.forward)
                recompute_blocks(model)
            yield

    def _trained_in(self, phase: Phase) -> dict[str, nn.Parameter]:
        with self._freezer.applied(phase.name, self._moment, self._moment):
            return {name: each for name, each in self._freezer.parameters[phase.name].items() if each.requires_grad}

    def _optimizer_state(self, phase: str, parameters: dict[str, nn.Parameter]) -> list[nn.Parameter]:
        """Steps the optimizer on tiny stand-ins, and lists a parameter once for each tensor like it in the state."""
        tiny = {name: nn.Parameter(torch.ones([3] * each.ndim)) for name, each in parameters.items()}
        try:
            optimizer = build_optimizer(self.config, phase, self._modules, tiny, Span(self._spec.schedule_steps, 1))
            for each in tiny.values():
                each.grad = torch.ones_like(each)
            optimizer.step(1, torch.ones(()))
            state = {key.rpartition("/"): tensor for key, tensor in optimizer.state_dict()["tensors"].items()}
        except Exception:  # A user's optimizer may take only its own kind of parameter. Most keep what Adam does.
            return 2 * [*parameters.values()]
        return [
            parameters[name] for (name, *_), each in state.items() if name in tiny and each.shape == tiny[name].shape
        ]

    def _size(self, tensors: Iterable[Tensor]) -> Size:
        sizes = [(_bytes(tensor), tensor in self._cut) for tensor in tensors]
        cut = sum(size for size, is_cut in sizes if is_cut)
        return Size(cut, sum(size for size, _ in sizes) - cut)


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.itemsize
