"""Gives lazy modules their shapes and first weights, by one forward pass before training."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from raytrain.config.settings import Config
from raytrain.data.batches.base import Batches, Position
from raytrain.data.prepared.dataset import Dataset
from raytrain.engine.step.clock import Clock
from raytrain.engine.step.single_row import single_row_batch_norm
from raytrain.engine.step.snapshot import MutableState, Snapshot
from raytrain.engine.step.transfer import on_device
from raytrain.rng import reseed
from raytrain.tasks.modules import TaskModules
from raytrain.tasks.task import Slice, Task
from raytrain.user_code.importer import user_code_errors
from raytrain.user_dataset.loaders import loaders_for
from raytrain.user_dataset.loading import Request

_MAX_ROWS = 8


def initialize_lazy_modules(
    config: Config, task: Task, dataset: Dataset, batches: Batches, device: torch.device
) -> None:
    """Runs each phase's loss on the first rows of the data, if any tensor is lazy, and undoes all else that it does."""
    modules = TaskModules(task)
    if not _lazy_names(modules):
        return
    snapshot = Snapshot(MutableState(modules, device))
    fresh: list[tuple[Tensor, Tensor]] = []

    def remember_buffers(module: nn.Module, _: Any) -> None:  # It runs after the module's own hook has filled them.
        fresh.extend((buffer, buffer.clone()) for buffer in module.buffers(recurse=False))

    columns = sample_rows(config, dataset, batches, min(config.train.slice_size or _MAX_ROWS, _MAX_ROWS))
    with contextlib.ExitStack() as cleanup, user_code_errors(config.task.kind), single_row_batch_norm():
        for module in modules.modules():
            if any(map(is_lazy, module.buffers(recurse=False))):
                cleanup.enter_context(module.register_forward_pre_hook(remember_buffers))
        reseed(device, config.run.seed, "lazy weights")
        for phase in task.phases():
            phase.loss(Slice(on_device(columns, device), None, *Clock(task, device).at()))
    snapshot.restore()
    for buffer, values in reversed(fresh):
        buffer.detach().copy_(values)
    if names := _lazy_names(modules):
        raise config.mistake(
            "model",
            f"has the lazy tensor {names[0]}, which the first rows do not reach, so its shape is unknown. "
            "Give that layer its sizes, or call it once on an example when you build the model.",
        )


def _lazy_names(modules: TaskModules) -> list[str]:
    return [name for name, tensor in (*modules.named_parameters(), *modules.named_buffers()) if is_lazy(tensor)]


def sample_rows(config: Config, dataset: Dataset, batches: Batches, size: int, among: int = 1) -> Any:
    """Returns the first slice of one of the first `among` batches: that with the most data, since lengths may vary."""
    positions = [batches.after(Position(0, 0), count) for count in range(among)]
    slices = [batches.read(position, 0, min(batches.size(position), size)) for position in positions]
    loader = loaders_for(config, dataset, ["train"])["train"]
    if not loader.loads_samples:
        return max(slices, key=lambda rows: sum(column.nbytes for column in rows.values()))
    (samples,) = loader.load([Request(slices[0], positions[0], 0)])
    return samples
