"""Builds torch's own optimizers from their settings."""

from typing import Any

import torch

from raytrain.config.optimizers import AdamSettings, RmspropSettings, SgdSettings
from raytrain.optim.rmsprop import Rmsprop

ParamGroups = list[dict[str, Any]]


def sgd(groups: ParamGroups, settings: SgdSettings) -> torch.optim.Optimizer:
    momentum = settings.momentum
    if momentum is None:
        momentum = 0.9 if settings.kind == "momentum" or settings.nesterov else 0.0
    return torch.optim.SGD(groups, settings.lr, momentum, nesterov=settings.nesterov and momentum > 0, fused=True)


def adam(groups: ParamGroups, settings: AdamSettings) -> torch.optim.Optimizer:
    kind = torch.optim.AdamW if settings.kind == "adamw" else torch.optim.Adam
    return kind(groups, settings.lr, settings.betas, settings.eps, weight_decay=0, fused=True)


def rmsprop(groups: ParamGroups, settings: RmspropSettings) -> torch.optim.Optimizer:
    return Rmsprop(groups, settings.lr, settings.alpha, settings.eps, momentum=settings.momentum)
