"""The learning rate, as a factor of `optimizer.lr`. `step` counts the steps already done, and `epoch` the epochs."""

import math
from typing import Any, Generic, TypeVar

from raytrain.config.schedules import (
    CycleSettings,
    DecaySettings,
    EpochDecaySettings,
    MilestoneSettings,
    PlateauSettings,
    ScheduleSettings,
    StableDecaySettings,
)

Settings = TypeVar("Settings", bound=ScheduleSettings)

# The defaults of torch's OneCycleLR.
_CYCLE_START, _CYCLE_END = 1 / 25, 1 / 25e4


class Schedule(Generic[Settings]):
    """A warm-up and then a constant rate. Subclasses give the rate a shape."""

    def __init__(self, settings: Settings, run_steps: int) -> None:
        self.settings = settings
        self.steps = settings.steps or run_steps
        self.state: dict[str, Any] = {}
        """What cannot be worked out from the step. It is saved in checkpoints."""

    def factor(self, step: int, epoch: int) -> float:
        return min(1.0, (step + 1) / max(1, self.settings.warmup_steps)) * self.shape(step, epoch)

    def shape(self, step: int, epoch: int) -> float:
        return 1.0

    def observe(self, improved: bool) -> None:
        """Called after each scheduled validation."""

    def progress(self, step: int, start: float) -> float:
        """0 until `start`, and 1 from the end of the schedule on."""
        return min(1.0, max(0.0, step - start) / max(1.0, self.steps - start))


class EpochDecay(Schedule[EpochDecaySettings]):
    def shape(self, step: int, epoch: int) -> float:
        return self.settings.factor ** max(0, epoch + 1 - self.settings.after_epochs)


class Decay(Schedule[DecaySettings]):
    def shape(self, step: int, epoch: int) -> float:
        done = self.progress(step, self.settings.warmup_steps)
        final = self.settings.final_factor
        return _along_cosine(1, final, done) if self.settings.kind == "cosine" else final + (1 - final) * (1 - done)


class StableDecay(Schedule[StableDecaySettings]):
    def shape(self, step: int, epoch: int) -> float:
        start = max(self.settings.warmup_steps, self.steps * (1 - self.settings.decay_fraction))
        return 1 - (1 - self.settings.final_factor) * self.progress(step, start)


class Cycle(Schedule[CycleSettings]):
    def shape(self, step: int, epoch: int) -> float:
        peak, number = self.steps * self.settings.peak_fraction, step + 1
        if self.settings.kind == "triangular":
            return number / peak if number < peak else 1 - self.progress(number, peak)
        if number < peak:
            return _along_cosine(_CYCLE_START, 1, step / (peak - 1))
        return _along_cosine(1, _CYCLE_END, self.progress(number, peak))


class Milestones(Schedule[MilestoneSettings]):
    def shape(self, step: int, epoch: int) -> float:
        steps = [*self.settings.at_steps, *(round(share * self.steps) for share in self.settings.at_fractions)]
        passed = sum(step >= at for at in steps) + sum(epoch >= at for at in self.settings.at_epochs)
        return self.settings.factor**passed


class Plateau(Schedule[PlateauSettings]):
    def shape(self, step: int, epoch: int) -> float:
        return self.settings.factor ** int(self.state.get("drops", 0))

    def observe(self, improved: bool) -> None:
        waited = 0 if improved else self.state.get("waited", 0) + 1
        drop = waited > self.settings.patience
        self.state = {"drops": self.state.get("drops", 0) + drop, "waited": 0 if drop else waited}


def _along_cosine(start: float, end: float, done: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * done)) / 2
