"""A linear recurrence in log₂ T rounds for T time steps, by the parallel scan of Brent and Kung (1982)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def linear_recurrence(keep: Tensor, update: Tensor, first: Tensor) -> Tensor:
    """Returns the states `keep[t] * state[t - 1] + update[t]` (batch, time, width), from a `first` (batch, width)."""
    update = torch.cat([torch.addcmul(update[:, :1], keep[:, :1], first[:, None]), update[:, 1:]], 1)
    if not torch.is_grad_enabled():  # An export can trace this, and cannot trace a custom function.
        return _scan(keep, update)
    states: Tensor = _Recurrence.apply(keep, update)  # type: ignore[no-untyped-call]
    return states


class _Recurrence(torch.autograd.Function):
    """Starts from a state of zeros. Its gradient is the same recurrence, run backwards in time."""

    @staticmethod
    def forward(context: Any, keep: Tensor, update: Tensor) -> Tensor:
        states = _scan(keep, update)
        context.save_for_backward(keep, states)
        return states

    @staticmethod
    def backward(context: Any, to_states: Tensor) -> tuple[Tensor, Tensor]:
        keep, states = context.saved_tensors
        to_update = _Recurrence.apply(keep.roll(-1, 1).flip(1), to_states.flip(1)).flip(1)  # type: ignore[no-untyped-call]
        return to_update * F.pad(states[:, :-1], (0, 0, 1, 0)), to_update


def _scan(keep: Tensor, update: Tensor) -> Tensor:
    """Joins neighbouring spans of doubling length, and then fills in the states between their ends."""
    keep = keep.clone()
    states = update.clone()
    spans = [1 << level for level in range(int(states.shape[1]).bit_length() - 1)]
    for span in spans:
        right, left = _pairs(2 * span - 1, span)
        states[right].addcmul_(keep[right], states[left])
        keep[right].mul_(keep[left])
    for span in reversed(spans):
        right, left = _pairs(3 * span - 1, span)
        states[right].addcmul_(keep[right], states[left])
    return states


def _pairs(start: int, span: int) -> tuple[tuple[slice, slice], ...]:
    """Indexes every second span's last step from `start` on, and the step that lies one span before each."""
    return (slice(None), slice(start, None, 2 * span)), (slice(None), slice(start - span, -span, 2 * span))
