"""The Muon optimizer (Jordan et al., 2024).

torch's own takes only matrices, and computes in bf16, which most CPUs only emulate.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.config.optimizers import MuonSettings
from raytrain.optim.gradients import unscale
from raytrain.optim.kinds import ParamGroups

_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5


def muon(
    groups: ParamGroups, settings: MuonSettings, is_hidden: Callable[[nn.Parameter], bool]
) -> torch.optim.Optimizer:
    """Splits each group into the matrices of hidden layers, which get Muon's update, and the rest, for AdamW."""
    split_groups = []
    for group in groups:
        for hidden in (True, False):
            if members := [parameter for parameter in group["params"] if is_hidden(parameter) == hidden]:
                split_groups.append({**group, "params": members, "muon": hidden})
    return Muon(split_groups or groups, settings)


class Muon(torch.optim.AdamW):
    """Updates the groups that are marked `muon` by their orthogonalized momentum, and the others as AdamW does."""

    def __init__(self, groups: ParamGroups, settings: MuonSettings) -> None:
        super().__init__(groups, settings.lr, settings.betas, settings.eps, weight_decay=0, fused=True)
        self._momentum = settings.momentum

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group.get("muon")]
        try:
            super().step()
        finally:
            self.param_groups = groups
        for group in groups:
            parameters = [each for each in group["params"] if group.get("muon") and each.grad is not None]
            keep = unscale([each.grad for each in parameters], self)
            for parameter in parameters:
                self._update(parameter, parameter.grad, group["lr"] * keep, group["weight_decay"], keep)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Bypasses AdamW's method, which looks for a step count that Muon's parameters do not have."""
        torch.optim.Optimizer.__setstate__(self, state)

    def _update(self, parameter: Tensor, gradient: Tensor, lr: Any, weight_decay: float, keep: Any) -> None:
        """`keep` is 1, or 0 for an update that is to change nothing. It and the rate may be tensors."""
        state = self.state[parameter]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        average = state["momentum_buffer"]
        average += (gradient - average) * ((1 - self._momentum) * keep)
        direction = orthogonalize(gradient.lerp(average, self._momentum).flatten(1))  # (outputs, inputs)
        # This makes the update as large as one of AdamW's (Liu et al., 2025), so that one rate serves both.
        scale = 0.2 * math.sqrt(max(direction.shape))
        parameter.mul_(1 - lr * weight_decay).sub_(
            direction.reshape(parameter.shape).to(parameter.dtype) * (lr * scale)
        )


def orthogonalize(matrix: Tensor) -> Tensor:
    """Brings every singular value near 1, by Newton-Schulz iterations."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix
    wide = wide.to(torch.bfloat16 if wide.is_cuda else torch.promote_types(wide.dtype, torch.float32))
    wide = wide / wide.norm().clamp(min=1e-7)
    a, b, c = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = wide @ wide.T
        polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        wide = torch.addmm(wide, polynomial, wide, beta=a)
    return wide.T if is_tall else wide
