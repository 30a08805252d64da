"""Judges on the device whether a gradient's norm is a spike, for `train.skip_spikes`."""

import math
from typing import Any

import torch
from torch import Tensor

_LENGTH = 128
_WARM_UP = 16
_MEDIAN = _LENGTH // 2
_ONE_DEVIATION_UP = round(0.841 * _LENGTH) - 1  # Of a normal distribution, this share lies below that.
_MIN_DEVIATION = 0.1  # Of the median. Where the norms hardly vary, a small rise is still no spike.


class NormHistory:
    """Holds a phase's latest gradient norms, skipped or not, and gives the limit that follows from them.

    The mean and the standard deviation are estimated from quantiles. So one spike does not hide the next, and a new
    level is accepted once a sixth of the history has it. Nothing waits for the device, and all changes are in place.
    """

    def __init__(self, deviations: float, device: torch.device) -> None:
        self._deviations = deviations
        self._norms = torch.zeros(_LENGTH, dtype=torch.float64, device=device)
        self._count = torch.zeros((), dtype=torch.int64, device=device)
        self._places = torch.arange(_LENGTH, device=device)

    def limit(self) -> Tensor:
        """Returns the highest norm that is no spike."""
        ordered = self._norms.sort().values
        median = ordered[_MEDIAN]
        deviation = torch.maximum(ordered[_ONE_DEVIATION_UP] - median, _MIN_DEVIATION * median)
        return (median + self._deviations * deviation).masked_fill(self._count < _WARM_UP, math.inf)

    def add(self, norm: Tensor) -> None:
        """Replaces the oldest norm. Those of the warm-up take several places each, and so fill the history."""
        is_usable = norm.isfinite() & (norm > 0)
        early = self._places // (_LENGTH // _WARM_UP) == self._count
        oldest = self._places == (self._count - _WARM_UP) % _LENGTH
        replaced = torch.where(self._count < _WARM_UP, early, oldest) & is_usable
        self._norms.copy_(torch.where(replaced, norm.double(), self._norms))
        self._count += is_usable

    def state_dict(self) -> dict[str, Any]:
        return {"tensors": {"norms": self._norms, "count": self._count}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if tensors := state["tensors"]:
            self._norms.copy_(tensors["norms"])
            self._count.copy_(tensors["count"])
