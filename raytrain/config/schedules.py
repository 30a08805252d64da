"""The `optimizer.schedule` section."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from raytrain.config.section import Choice, Count, Custom, Factor, Fraction, Positive, SettingError, Whole

_LENGTHS = [(f"{length}steps", f"{length}epochs") for length in ("", "warmup_", "period_")]


class ScheduleSettings(Choice):
    replaces: ClassVar = {one: (other,) for pair in _LENGTHS for one, other in (pair, pair[::-1])}
    kind: str = "constant"
    warmup_steps: Whole = Field(0, description="Steps over which the rate first rises in a line to its full value.")
    steps: Count | None = Field(
        None, description="Its length, warm-up included. Unset: the length of the run at its first launch."
    )
    warmup_epochs: Positive | None = Field(None, description="`warmup_steps`, in epochs.")
    epochs: Positive | None = Field(None, description="`steps`, in epochs.")

    @model_validator(mode="after")
    def _one_unit(self) -> Self:
        for steps, epochs in _LENGTHS:
            if getattr(self, steps, None) and getattr(self, epochs, None):
                raise SettingError(epochs, f"and {steps} give the same length. Keep one.")
        return self


class ConstantSettings(ScheduleSettings):
    """The rate stays as it is."""

    target = "raytrain.optim.schedules:Schedule"
    kind: Literal["constant"] = "constant"


class EpochDecaySettings(ScheduleSettings):
    """The rate falls by a factor each epoch."""

    target = "raytrain.optim.schedules:EpochDecay"
    kind: Literal["epoch_decay"] = "epoch_decay"
    factor: Factor = Field(0.5, description="What the rate is multiplied by.")
    after_epochs: Count = Field(1, description="Epochs at the full rate.")


class DecaySettings(ScheduleSettings):
    """After the warm-up the rate falls along half a cosine, or a line."""

    target = "raytrain.optim.schedules:Decay"
    kind: Literal["cosine", "linear"] = "cosine"
    final_factor: Fraction = Field(0.0, description="The last rate, as a share of `lr`.")


class StableDecaySettings(ScheduleSettings):
    """The rate holds, then falls in a line."""

    target = "raytrain.optim.schedules:StableDecay"
    kind: Literal["stable_decay"] = "stable_decay"
    decay_fraction: Factor = Field(0.2, description="The share of the schedule that the fall takes.")
    final_factor: Fraction = Field(0.0, description="The last rate, as a share of `lr`.")


class CycleSettings(ScheduleSettings):
    """The rate rises to `lr` and falls again: in lines from and to 0, or along cosines as in torch's `OneCycleLR`."""

    target = "raytrain.optim.schedules:Cycle"
    kind: Literal["triangular", "one_cycle"] = "triangular"
    peak_fraction: Annotated[Positive, Field(lt=1)] = Field(0.4, description="How far through the schedule it peaks.")


class MilestoneSettings(ScheduleSettings):
    """The rate falls by a factor at each of the listed points."""

    target = "raytrain.optim.schedules:Milestones"
    kind: Literal["milestones"] = "milestones"
    at_steps: list[Count] = Field([], description="Steps after which it falls.")
    at_fractions: list[Factor] = Field([], description="Shares of the schedule's length after which it falls.")
    at_epochs: list[Count] = Field([], description="Epochs after which it falls.")
    factor: Factor = Field(0.1, description="What the rate is multiplied by.")


class _PeriodicSettings(ScheduleSettings):
    period_steps: Count | None = Field(None, description="The length of a period. Unset: one epoch.")
    period_epochs: Positive | None = Field(None, description="`period_steps`, in epochs.")


class RestartSettings(_PeriodicSettings):
    """After the warm-up the rate falls along half a cosine in each period (Loshchilov and Hutter, 2017)."""

    target = "raytrain.optim.schedules:Restarts"
    kind: Literal["cosine_restarts"] = "cosine_restarts"
    period_factor: Annotated[Positive, Field(ge=1)] = Field(2, description="How much longer each period is.")
    factor: Factor = Field(1, description="What the height of the cosine is multiplied by at each restart.")
    final_factor: Fraction = Field(0.0, description="The rate at the end of a period, as a share of `lr`.")


class ExponentialSettings(_PeriodicSettings):
    """After the warm-up the rate falls by a factor over each period."""

    target = "raytrain.optim.schedules:Exponential"
    kind: Literal["exponential"] = "exponential"
    factor: Factor = Field(0.5, description="What the rate is multiplied by.")
    staircase: bool = Field(False, description="Fall all at once, at the end of a period.")


class PlateauSettings(ScheduleSettings):
    """The rate falls by a factor when `eval.metric` stops improving."""

    target = "raytrain.optim.schedules:Plateau"
    kind: Literal["plateau"] = "plateau"
    factor: Factor = Field(0.25, description="What the rate is multiplied by.")
    patience: Whole = Field(0, description="Validations in a row without a new best that are let pass.")


class CustomScheduleSettings(ScheduleSettings, Custom):
    """Your own function from `step`, `epoch` or `steps` to a factor of the rate; or a scheduler like torch's."""

    target = "raytrain.optim.own_schedule:OwnSchedule"
    interval: Literal["step", "epoch"] = Field("step", description="How often a scheduler like torch's is stepped.")
