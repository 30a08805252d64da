"""torch's own optimizers, from their settings."""

from typing import Any

import torch
from torch import Tensor

from raytrain.config.optimizers import AdamSettings, RmspropSettings, SgdSettings

Groups = list[dict[str, Any]]
FUSED = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


def sgd(groups: Groups, settings: SgdSettings) -> torch.optim.Optimizer:
    default = 0.9 if settings.kind == "momentum" or settings.nesterov else 0.0
    momentum = default if settings.momentum is None else settings.momentum
    return torch.optim.SGD(groups, settings.lr, momentum, nesterov=settings.nesterov and momentum > 0, fused=True)


def adam(groups: Groups, settings: AdamSettings) -> torch.optim.Optimizer:
    kind = torch.optim.AdamW if settings.kind == "adamw" else torch.optim.Adam
    return kind(groups, settings.lr, settings.betas, settings.eps, weight_decay=0, fused=True)


def rmsprop(groups: Groups, settings: RmspropSettings) -> torch.optim.Optimizer:
    return torch.optim.RMSprop(groups, settings.lr, settings.alpha, settings.eps, momentum=settings.momentum)


def fused_step(optimizer: torch.optim.Optimizer, divisor: Tensor, finite: Tensor) -> None:
    """One kernel divides the gradients and updates, or else skips. This is how GradScaler drives it."""
    for group in optimizer.param_groups:
        # SGD's own first step would leave the momentum as uninitialised memory if that step were skipped.
        for parameter in group["params"] if group.get("momentum") else ():
            if parameter.grad is not None and not optimizer.state[parameter]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    vars(optimizer).update(grad_scale=divisor, found_inf=(~finite).float())
    optimizer.step()
