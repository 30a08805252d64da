"""Keeps fp16 gradients in range. torch's GradScaler would unscale them in a pass of its own."""

import torch
from torch import Tensor

# Losses are sums, so this is on top of the count of a slice.
_FIRST = 64.0
_UPDATES_TO_GROW = 500


class LossScale:
    def __init__(self, device: torch.device) -> None:
        self.value = torch.tensor(_FIRST, device=device)
        self._clean = torch.tensor(0, device=device)

    def update(self, finite: Tensor) -> None:
        """Halves after an overflow, and doubles after a stretch without one."""
        clean = (self._clean + 1) * finite
        grows = clean == _UPDATES_TO_GROW
        self.value = torch.where(finite, self.value * (1 + grows), self.value / 2)
        self._clean = clean * ~grows

    def state(self) -> tuple[float, int]:
        return float(self.value), int(self._clean)

    def load(self, state: tuple[float, int]) -> None:
        self.value, self._clean = self.value.new_tensor(state[0]), self._clean.new_tensor(state[1])
