"""Counts skipped updates. The device decides them, and is asked only when something else waits for it anyway."""

from collections.abc import Callable

import torch
from torch import Tensor

from raytrain.engine.progress import Progress
from raytrain.errors import TrainingError

_MOST_UNCOUNTED = 100


class Skips:
    def __init__(self, progress: Progress, limit: int, routine: int, warn: Callable[[str], None]) -> None:
        """Up to `routine` in a row need no warning: fp16 finds its scale by overflowing."""
        self._progress, self._limit, self._routine, self._warn = progress, limit, routine, warn
        self._uncounted: list[tuple[str, int, Tensor]] = []

    def note(self, phase: str, finite: Tensor) -> None:
        self._uncounted.append((phase, self._progress.step + 1, finite))
        if len(self._uncounted) >= _MOST_UNCOUNTED:
            self.count()

    def count(self) -> None:
        updates, self._uncounted = self._uncounted, []
        verdicts = torch.stack([finite for *_, finite in updates]).tolist() if updates else []
        for (phase, step, _), applied in zip(updates, verdicts, strict=True):
            self._count(phase, step, applied)

    def _count(self, phase: str, step: int, applied: bool) -> None:
        progress = self._progress
        progress.updates[phase] = progress.updates.get(phase, 0) + applied
        progress.skipped += not applied
        in_a_row = progress.skipped_in_a_row[phase] = 0 if applied else progress.skipped_in_a_row.get(phase, 0) + 1
        if in_a_row == self._routine + 1:
            self._warn(
                f"The gradient at step {step} is not finite; skipped the update. If it recurs, lower optimizer.lr."
            )
        if in_a_row > self._limit:
            raise TrainingError(
                f"Training diverged: {in_a_row} gradients in a row were not finite, up to step {step}. "
                "Lower optimizer.lr or set optimizer.clip, and resume with --allow-change or start again with --fresh."
            )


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
