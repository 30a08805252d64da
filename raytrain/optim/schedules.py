"""The built-in learning-rate schedules.

Each gives the rate as a factor of `optimizer.lr`. `step` counts the steps already done, and `epoch` the epochs.
"""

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
_CYCLE_START = 1 / 25
_CYCLE_END = 1 / 25e4
NEGLIGIBLE_FACTOR = _CYCLE_END
"""A factor this small is as good as 0."""


class Span(NamedTuple):
    """Holds the lengths that a schedule is measured against: the run's at its first launch, and an epoch's."""

    run_steps: int
    epoch_steps: float = 1

    def to_steps(self, steps: int | None, epochs: float | None) -> int | None:
        """Converts a length that is given in either unit."""
        return max(1, round(epochs * self.epoch_steps)) if epochs else steps


class Schedule(Generic[Settings]):
    """Warms the rate up linearly, and then keeps it constant. A subclass gives it another shape."""

    def __init__(self, settings: Settings, span: Span, lr: float = 1.0) -> None:
        self.settings = settings
        self.span = span
        self.steps = span.to_steps(settings.steps, settings.epochs) or span.run_steps
        self.warmup = span.to_steps(settings.warmup_steps, settings.warmup_epochs) or 0
        self._history: dict[str, Any] = {}
        """Whatever cannot be worked out from the step."""

    def factor(self, step: int, epoch: int) -> float:
        return min(1.0, (step + 1) / max(1, self.warmup)) * self.shape(step, epoch)

    def shape(self, step: int, epoch: int) -> float:
        """Returns the factor without the warm-up."""
        return 1.0

    def observe(self, improved: bool) -> None:
        """Takes the result of a scheduled validation."""

    def state_dict(self) -> dict[str, Any]:
        return {"values": dict(self._history)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._history = dict(state["values"])

    def _fraction_done(self, step: int, start: float) -> float:
        """Rises from 0 at `start` to 1 at the end of the schedule, and stays there."""
        return min(1.0, max(0.0, step - start) / max(1.0, self.steps - start))


class EpochDecay(Schedule[EpochDecaySettings]):
    """Multiplies the rate by a factor in every epoch after the first few."""

    def shape(self, step: int, epoch: int) -> float:
        return self.settings.factor ** max(0, epoch + 1 - self.settings.after_epochs)


class Decay(Schedule[DecaySettings]):
    """Lowers the rate to its final factor, along half a cosine or a straight line."""

    def shape(self, step: int, epoch: int) -> float:
        done = self._fraction_done(step, self.warmup)
        final = self.settings.final_factor
        return _cosine(1, final, done) if self.settings.kind == "cosine" else final + (1 - final) * (1 - done)


class StableDecay(Schedule[StableDecaySettings]):
    """Holds the rate, and lowers it linearly over the last part of the run (warmup-stable-decay)."""

    def shape(self, step: int, epoch: int) -> float:
        start = max(self.warmup, self.steps * (1 - self.settings.decay_fraction))
        return 1 - (1 - self.settings.final_factor) * self._fraction_done(step, start)


class Cycle(Schedule[CycleSettings]):
    """Raises the rate to a peak and lowers it again, in a triangle or as torch's OneCycleLR does."""

    def shape(self, step: int, epoch: int) -> float:
        peak = self.steps * self.settings.peak_fraction
        number = step + 1
        if self.settings.kind == "triangular":
            return number / peak if number < peak else 1 - self._fraction_done(number, peak)
        if number < peak:
            return _cosine(_CYCLE_START, 1, step / (peak - 1))
        return _cosine(1, _CYCLE_END, self._fraction_done(number, peak))


class Milestones(Schedule[MilestoneSettings]):
    """Multiplies the rate by a factor at each of some steps, epochs or fractions of the run."""

    def shape(self, step: int, epoch: int) -> float:
        settings = self.settings
        steps = [*settings.at_steps, *(round(fraction * self.steps) for fraction in settings.at_fractions)]
        passed = sum(step >= at for at in steps) + sum(epoch >= at for at in settings.at_epochs)
        return settings.factor**passed


class Restarts(Schedule[RestartSettings]):
    """Follows a cosine that starts again after each period (SGDR; Loshchilov and Hutter, 2017)."""

    def shape(self, step: int, epoch: int) -> float:
        settings = self.settings
        elapsed = float(max(0, step - self.warmup))
        period = _period(settings, self.span)
        restarts = 0
        if settings.period_factor == 1:
            restarts = int(elapsed // period)
            elapsed %= period
        while elapsed >= period:
            elapsed -= period
            period *= settings.period_factor
            restarts += 1
        height = (1 - settings.final_factor) * settings.factor**restarts
        return settings.final_factor + _cosine(height, 0, elapsed / period)


class Exponential(Schedule[ExponentialSettings]):
    """Multiplies the rate by a factor over each period, smoothly or all at once."""

    def shape(self, step: int, epoch: int) -> float:
        periods = max(0, step - self.warmup) / _period(self.settings, self.span)
        if self.settings.staircase:
            periods = math.floor(periods)
        return float(self.settings.factor**periods)


class Plateau(Schedule[PlateauSettings]):
    """Multiplies the rate by a factor whenever validation has not improved for longer than its patience."""

    def shape(self, step: int, epoch: int) -> float:
        return self.settings.factor ** int(self._history.get("drops", 0))

    def observe(self, improved: bool) -> None:
        drops = self._history.get("drops", 0)
        waited = 0 if improved else self._history.get("waited", 0) + 1
        if waited > self.settings.patience:
            drops += 1
            waited = 0
        self._history = {"drops": drops, "waited": waited}


def _period(settings: RestartSettings | ExponentialSettings, span: Span) -> float:
    return span.to_steps(settings.period_steps, settings.period_epochs) or max(1, span.epoch_steps)


def _cosine(start: float, end: float, done: float) -> float:
    """Goes from `start` to `end` along half a cosine, as `done` goes from 0 to 1."""
    return end + (start - end) * (1 + math.cos(math.pi * done)) / 2
