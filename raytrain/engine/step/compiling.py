"""Runs a phase's loss through torch.compile."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from raytrain.tasks.task import Loss, Slice

LossFunction = Callable[[Slice], Loss]


def compiled(loss: LossFunction, mode: bool | str, exact: bool, module: nn.Module) -> LossFunction:
    chosen = mode if isinstance(mode, str) else None
    whole: LossFunction = torch.compile(loss, mode=chosen, dynamic=False if exact else None)
    if exact:  # Splitting the graph at DDP's buckets would give one worker other kernels than two.
        whole = torch._dynamo.config.patch(optimize_ddp=False)(whole)
    return _replayed(whole, module) if chosen in ("reduce-overhead", "max-autotune") else whole


def _replayed(loss: LossFunction, module: nn.Module) -> LossFunction:
    """A CUDA graph writes each replay over the last, so all that outlives a slice needs memory of its own."""

    def run(rows: Slice) -> Loss:
        torch.compiler.cudagraph_mark_step_begin()
        for parameter in module.parameters():
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        result = loss(rows)
        kept = {name: getattr(result, name) for name in ("total", "count", "terms", "carry")}
        return replace(result, **tree_map_only(Tensor, torch.clone, kept))

    return run
