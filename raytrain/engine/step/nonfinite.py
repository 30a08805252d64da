"""What follows from a gradient that is not finite or is a spike: the count of skipped updates, and fp16's scale."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from raytrain.config.settings import TrainSettings
from raytrain.engine.progress import Progress
from raytrain.errors import TrainingError

_MAX_PENDING = 100
_SPIKES_REPORTED = 10
_INITIAL_SCALE = 64.0  # It is smaller than GradScaler's, since a loss here is a sum over its slice.
_GROWTH_INTERVAL = 500


@dataclass
class SkipCounter:
    """Counts applied and skipped updates into the progress, and notices too many that are not finite.

    The device decides whether to skip. Its answers are read in bulk, mostly when the host has to wait for it anyway.
    """

    progress: Progress
    settings: TrainSettings
    tolerated: int
    """More gradients in a row than this that are not finite give a warning."""
    warn: Callable[[str], None]
    _pending: list[tuple[str, int, Tensor]] = field(default_factory=list)

    def add(self, phase: str, flags: Tensor) -> None:
        """Takes what `Updater.update` has returned."""
        self._pending.append((phase, self.progress.step + 1, flags))
        if len(self._pending) >= _MAX_PENDING:
            self.flush()

    def flush(self) -> None:
        """Waits for the device, and brings the counts up to date."""
        if self._pending:
            phases, steps, flags = zip(*self._pending, strict=True)
            self._pending = []
            for phase, step, (finite, used) in zip(phases, steps, torch.stack(flags).tolist(), strict=True):
                self._count(phase, step, finite, used)

    def _count(self, phase: str, step: int, finite: bool, used: bool) -> None:
        progress = self.progress
        progress.updates[phase] = progress.updates.get(phase, 0) + used
        progress.skipped += not used
        progress.skipped_in_a_row[phase] = 0 if finite else progress.skipped_in_a_row.get(phase, 0) + 1
        if not finite:
            self._note_nonfinite(step, progress.skipped_in_a_row[phase])
        elif not used:
            self._count_spike(step)

    def _count_spike(self, step: int) -> None:
        self.progress.skipped_spikes += 1
        count = self.progress.skipped_spikes
        if count <= _SPIKES_REPORTED:
            later = " Later spikes are only counted, in train/skipped_spikes." if count == _SPIKES_REPORTED else ""
            self.warn(f"The gradient at step {step} is a spike, far above its recent norms; skipped the update.{later}")

    def _note_nonfinite(self, step: int, in_a_row: int) -> None:
        if in_a_row == self.tolerated + 1:
            self.warn(
                f"The gradient at step {step} is not finite; skipped the update. If it recurs, lower optimizer.lr."
            )
        if in_a_row <= self.settings.max_skipped:
            return
        cause = f"{in_a_row} gradients in a row were not finite, up to step {step}"
        if not self.settings.rollbacks:
            raise TrainingError(
                f"Training diverged: {cause}. Lower optimizer.lr or set optimizer.clip, and resume with --allow-change "
                "or start again with --fresh. A run that starts with train.skip_spikes=6 leaves out the updates that "
                "can cause this, and one with train.rollbacks=3 goes back to a sound checkpoint by itself."
            )
        self.progress.health.cause = self.progress.health.cause or cause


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
