"""Runs a phase's loss through torch.compile."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from raytrain.tasks.task import Loss, Slice

LossFunction = Callable[[Slice], Loss]


def uses_cuda_graphs(setting: bool | str) -> bool:
    """Says whether `train.compile` replays CUDA graphs, which write each slice's gradients over the last one's."""
    return setting in ("reduce-overhead", "max-autotune")


def compile_loss(loss: LossFunction, setting: bool | str, exact: bool, module: nn.Module) -> LossFunction:
    """Compiles the loss as `train.compile` asks. If that setting is false, the loss is returned as it is."""
    if not setting:
        return loss
    mode = setting if isinstance(setting, str) else None
    loss = torch.compile(loss, mode=mode, dynamic=False if exact else None)
    if exact:  # Splitting the graph at DDP's buckets would give one worker other kernels than two.
        loss = torch._dynamo.config.patch(optimize_ddp=False)(loss)
    return _with_own_outputs(loss, module) if uses_cuda_graphs(setting) else loss


def _with_own_outputs(loss: LossFunction, module: nn.Module) -> LossFunction:
    """Gives all that outlives a slice memory of its own, since each replay of a CUDA graph overwrites the last."""

    def run(rows: Slice) -> Loss:
        torch.compiler.cudagraph_mark_step_begin()
        for parameter in module.parameters():
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        result = loss(rows)
        outputs = {name: getattr(result, name) for name in ("total", "count", "terms", "carry")}
        return replace(result, **tree_map_only(Tensor, torch.clone, outputs))

    return run
