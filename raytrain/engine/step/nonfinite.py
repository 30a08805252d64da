"""What follows from a gradient that is not finite: the count of skipped updates, and fp16's loss scale."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from raytrain.engine.progress import Progress
from raytrain.errors import TrainingError

_MAX_PENDING = 100
_INITIAL_SCALE = 64.0  # It is smaller than GradScaler's, since a loss here is a sum over its slice.
_GROWTH_INTERVAL = 500


@dataclass
class SkipCounter:
    """Counts applied and skipped updates into the progress, and ends a run that has diverged.

    The device decides whether to skip. Its answers are read in bulk, mostly when the host has to wait for it anyway.
    """

    progress: Progress
    limit: int
    """More skips in a row than this are an error."""
    tolerated: int
    """More skips in a row than this give a warning."""
    warn: Callable[[str], None]
    _pending: list[tuple[str, int, Tensor]] = field(default_factory=list)

    def add(self, phase: str, finite: Tensor) -> None:
        self._pending.append((phase, self.progress.step + 1, finite))
        if len(self._pending) >= _MAX_PENDING:
            self.flush()

    def flush(self) -> None:
        """Waits for the device, and brings the counts up to date."""
        if self._pending:
            phases, steps, flags = zip(*self._pending, strict=True)
            self._pending = []
            for phase, step, applied in zip(phases, steps, torch.stack(flags).tolist(), strict=True):
                self._count(phase, step, applied)

    def _count(self, phase: str, step: int, applied: bool) -> None:
        progress = self.progress
        progress.updates.setdefault(phase, 0)
        if applied:
            progress.updates[phase] += 1
            progress.skipped_in_a_row[phase] = 0
            return
        progress.skipped += 1
        in_a_row = progress.skipped_in_a_row.get(phase, 0) + 1
        progress.skipped_in_a_row[phase] = in_a_row
        if in_a_row == self.tolerated + 1:
            self.warn(
                f"The gradient at step {step} is not finite; skipped the update. If it recurs, lower optimizer.lr."
            )
        if in_a_row > self.limit:
            raise TrainingError(
                f"Training diverged: {in_a_row} gradients in a row were not finite, up to step {step}. "
                "Lower optimizer.lr or set optimizer.clip, and resume with --allow-change or start again with --fresh."
            )


class LossScale:
    """Holds the factor on an fp16 loss, and adapts it as torch's GradScaler does, without waiting for the device."""

    def __init__(self, device: torch.device) -> None:
        self.value = torch.tensor(_INITIAL_SCALE, device=device)
        self._growth_tracker = torch.tensor(0, device=device)
        """Counts the updates since the scale last changed."""

    def update(self, finite: Tensor) -> None:
        """Halves the scale after an overflow, and doubles it after a stretch without one."""
        streak = (self._growth_tracker + 1).where(finite, 0)
        grows = streak == _GROWTH_INTERVAL
        grown = torch.where(grows, self.value * 2, self.value)
        self.value.copy_(torch.where(finite, grown, self.value / 2))
        self._growth_tracker.copy_(streak.where(~grows, 0))

    def state_dict(self) -> dict[str, Any]:
        return {"values": (float(self.value), int(self._growth_tracker))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        scale, growth_tracker = state["values"]
        self.value.fill_(scale)
        self._growth_tracker.fill_(growth_tracker)
