"""Muon (Jordan et al., 2024). torch's takes only matrices, and computes in bf16, which most CPUs only emulate."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.config.optimizers import MuonSettings
from raytrain.optim.kinds import Groups

_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5


def muon(groups: Groups, settings: MuonSettings, hidden: Callable[[nn.Parameter], bool]) -> torch.optim.Optimizer:
    parts = [
        {**group, "params": members, "muon": is_hidden}
        for group in groups
        for is_hidden in (True, False)
        if (members := [each for each in group["params"] if hidden(each) == is_hidden])
    ]
    return Muon(parts or groups, settings)


class Muon(torch.optim.AdamW):
    """AdamW, but for the groups that are marked `muon`."""

    def __init__(self, groups: Groups, settings: MuonSettings) -> None:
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
            for parameter in group["params"] if group.get("muon") else ():
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group["lr"], group["weight_decay"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        """AdamW's would look for a step count that Muon's parameters do not have."""
        torch.optim.Optimizer.__setstate__(self, state)

    def _update(self, parameter: Tensor, gradient: Tensor, rate: float, decay: float) -> None:
        if not (state := self.state[parameter]):
            state["momentum_buffer"] = torch.zeros_like(parameter)
        average = state["momentum_buffer"].lerp_(gradient, 1 - self._momentum)
        direction = orthogonalized(gradient.lerp(average, self._momentum).flatten(1))
        # As large as an update of AdamW's (Liu et al., 2025), so that one rate serves both.
        scale = 0.2 * math.sqrt(max(direction.shape))
        parameter.mul_(1 - rate * decay).add_(direction.reshape(parameter.shape), alpha=-rate * scale)


def orthogonalized(matrix: Tensor) -> Tensor:
    """Newton-Schulz steps that bring every singular value near 1."""
    tall = matrix.shape[0] > matrix.shape[1]
    wide = (matrix.T if tall else matrix).to(torch.bfloat16 if matrix.is_cuda else matrix.dtype)
    wide = wide / wide.norm().clamp(min=1e-7)
    first, second, third = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=second, alpha=third), wide, beta=first)
    return wide.T if tall else wide
