"""The learning rate, as a factor of `optimizer.lr`. `step` counts the steps already done, and `epoch` the epochs."""

import math
from typing import Any, Generic, NamedTuple, TypeVar

from raytrain.config.schedules import (
    CycleSettings,
    DecaySettings,
    EpochDecaySettings,
    ExponentialSettings,
    MilestoneSettings,
    PlateauSettings,
    RestartSettings,
    ScheduleSettings,
    StableDecaySettings,
)

Settings = TypeVar("Settings", bound=ScheduleSettings)

# The defaults of torch's OneCycleLR.
_CYCLE_START, _CYCLE_END = 1 / 25, 1 / 25e4
SPENT = _CYCLE_END
"""A factor this small is as good as 0."""


class Span(NamedTuple):
    run_steps: int
    """At the first launch."""
    epoch_steps: float = 1

    def of(self, steps: int | None, epochs: float | None) -> int | None:
        """A length that is given in either unit, in steps."""
        return max(1, round(epochs * self.epoch_steps)) if epochs else steps


class Schedule(Generic[Settings]):
    """A warm-up and then a constant rate. Subclasses give the rate a shape."""

    def __init__(self, settings: Settings, span: Span, rate: float = 1.0) -> None:
        self.settings, self.span = settings, span
        self.steps = span.of(settings.steps, settings.epochs) or span.run_steps
        self.warmup = span.of(settings.warmup_steps, settings.warmup_epochs) or 0
        self.state: dict[str, Any] = {}
        """What cannot be worked out from the step. It is saved in checkpoints."""

    def factor(self, step: int, epoch: int) -> float:
        return min(1.0, (step + 1) / max(1, self.warmup)) * self.shape(step, epoch)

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
        done = self.progress(step, self.warmup)
        final = self.settings.final_factor
        return _along_cosine(1, final, done) if self.settings.kind == "cosine" else final + (1 - final) * (1 - done)


class StableDecay(Schedule[StableDecaySettings]):
    def shape(self, step: int, epoch: int) -> float:
        start = max(self.warmup, self.steps * (1 - self.settings.decay_fraction))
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


class Restarts(Schedule[RestartSettings]):
    def shape(self, step: int, epoch: int) -> float:
        settings, left = self.settings, float(max(0, step - self.warmup))
        period, restarts = _period(settings, self.span), 0
        if settings.period_factor == 1:
            restarts, left = int(left // period), left % period
        while left >= period:
            left, period, restarts = left - period, period * settings.period_factor, restarts + 1
        height = (1 - settings.final_factor) * settings.factor**restarts
        return settings.final_factor + _along_cosine(height, 0, left / period)


class Exponential(Schedule[ExponentialSettings]):
    def shape(self, step: int, epoch: int) -> float:
        periods = max(0, step - self.warmup) / _period(self.settings, self.span)
        return float(self.settings.factor ** (math.floor(periods) if self.settings.staircase else periods))


class Plateau(Schedule[PlateauSettings]):
    def shape(self, step: int, epoch: int) -> float:
        return self.settings.factor ** int(self.state.get("drops", 0))

    def observe(self, improved: bool) -> None:
        waited = 0 if improved else self.state.get("waited", 0) + 1
        drop = waited > self.settings.patience
        self.state = {"drops": self.state.get("drops", 0) + drop, "waited": 0 if drop else waited}


def _period(settings: RestartSettings | ExponentialSettings, span: Span) -> float:
    return span.of(settings.period_steps, settings.period_epochs) or max(1, span.epoch_steps)


def _along_cosine(start: float, end: float, done: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * done)) / 2
