"""torch's own optimizers, from their settings."""

from typing import Any

import torch

from raytrain.config.optimizers import AdamSettings, RmspropSettings, SgdSettings

Groups = list[dict[str, Any]]


def sgd(groups: Groups, settings: SgdSettings) -> torch.optim.Optimizer:
    default = 0.9 if settings.kind == "momentum" or settings.nesterov else 0.0
    momentum = default if settings.momentum is None else settings.momentum
    return torch.optim.SGD(groups, settings.lr, momentum, nesterov=settings.nesterov and momentum > 0)


def adam(groups: Groups, settings: AdamSettings) -> torch.optim.Optimizer:
    kind = torch.optim.AdamW if settings.kind == "adamw" else torch.optim.Adam
    return kind(groups, settings.lr, settings.betas, settings.eps, weight_decay=0, fused=True)


def rmsprop(groups: Groups, settings: RmspropSettings) -> torch.optim.Optimizer:
    return torch.optim.RMSprop(groups, settings.lr, settings.alpha, settings.eps, momentum=settings.momentum)
