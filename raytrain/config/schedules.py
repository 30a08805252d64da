"""The `optimizer.schedule` section."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from raytrain.config.fields import Count, Factor, Fraction, Positive, Whole
from raytrain.config.section import Choice, Custom, SettingError

_IN_EPOCHS = {"steps": "epochs", "warmup_steps": "warmup_epochs", "period_steps": "period_epochs"}
"""The two keys in which each length can be given. Setting one replaces an inherited other."""


class ScheduleSettings(Choice):
    """How the learning rate changes over the run. A schedule gives a factor that multiplies `optimizer.lr`."""

    replaces: ClassVar = {
        **{steps: (epochs,) for steps, epochs in _IN_EPOCHS.items()},
        **{epochs: (steps,) for steps, epochs in _IN_EPOCHS.items()},
    }
    kind: str = "constant"
    warmup_steps: Whole = Field(0, description="The steps over which the rate first rises linearly to its full value.")
    steps: Count | None = Field(
        None,
        description="The schedule's length in steps, including the warm-up. Unset: the length of the run at its "
        "first launch.",
    )
    warmup_epochs: Positive | None = Field(
        None, description="The length of the warm-up in epochs, in place of `warmup_steps`."
    )
    epochs: Positive | None = Field(None, description="The schedule's length in epochs, in place of `steps`.")

    @model_validator(mode="after")
    def _one_unit(self) -> Self:
        for steps, epochs in _IN_EPOCHS.items():
            if getattr(self, steps, None) and getattr(self, epochs, None):
                raise SettingError(epochs, f"and {steps} give the same length. Keep one.")
        return self

    def length_in_epochs(self) -> str | None:
        """The key of a length that is given in epochs, or that is one epoch by default."""
        given = [key for key in _IN_EPOCHS.values() if getattr(self, key, None)]
        if getattr(self, "period_steps", 0) is None:
            given.append("period_steps")
        return next(iter(given), None)


class ConstantSettings(ScheduleSettings):
    """The rate stays as it is."""

    target = "raytrain.optim.schedules:Schedule"
    kind: Literal["constant"] = "constant"


class EpochDecaySettings(ScheduleSettings):
    """The rate falls by a factor each epoch."""

    target = "raytrain.optim.schedules:EpochDecay"
    kind: Literal["epoch_decay"] = "epoch_decay"
    factor: Factor = Field(0.5, description="What the rate is multiplied by at each fall.")
    after_epochs: Count = Field(1, description="The epochs at the full rate, before the first fall.")


class DecaySettings(ScheduleSettings):
    """After the warm-up the rate falls along half a cosine, or linearly."""

    target = "raytrain.optim.schedules:Decay"
    kind: Literal["cosine", "linear"] = "cosine"
    final_factor: Fraction = Field(0.0, description="The final rate, as a share of `lr`.")


class StableDecaySettings(ScheduleSettings):
    """The rate stays constant, and then falls linearly at the end of the schedule."""

    target = "raytrain.optim.schedules:StableDecay"
    kind: Literal["stable_decay"] = "stable_decay"
    decay_fraction: Factor = Field(0.2, description="The share of the schedule that the fall takes.")
    final_factor: Fraction = Field(0.0, description="The final rate, as a share of `lr`.")


class CycleSettings(ScheduleSettings):
    """The rate rises to `lr` and falls again: linearly from and to 0, or along cosines as in torch's `OneCycleLR`."""

    target = "raytrain.optim.schedules:Cycle"
    kind: Literal["triangular", "one_cycle"] = "triangular"
    peak_fraction: Annotated[Positive, Field(lt=1)] = Field(
        0.4, description="The share of the schedule after which the rate peaks."
    )


class MilestoneSettings(ScheduleSettings):
    """The rate falls by a factor at each of the listed points."""

    target = "raytrain.optim.schedules:Milestones"
    kind: Literal["milestones"] = "milestones"
    at_steps: list[Count] = Field([], description="The steps after which the rate falls.")
    at_fractions: list[Factor] = Field([], description="The shares of the schedule's length after which it falls.")
    at_epochs: list[Count] = Field([], description="The epochs after which it falls.")
    factor: Factor = Field(0.1, description="What the rate is multiplied by at each fall.")


class _PeriodicSettings(ScheduleSettings):
    """The keys of the schedules that work in periods."""

    period_steps: Count | None = Field(None, description="The length of a period in steps. Unset: one epoch.")
    period_epochs: Positive | None = Field(None, description="That length in epochs, in place of `period_steps`.")


class RestartSettings(_PeriodicSettings):
    """After the warm-up the rate falls along half a cosine in each period (Loshchilov and Hutter, 2017)."""

    target = "raytrain.optim.schedules:Restarts"
    kind: Literal["cosine_restarts"] = "cosine_restarts"
    period_factor: Annotated[Positive, Field(ge=1)] = Field(
        2, description="Each period is this many times as long as the one before."
    )
    factor: Factor = Field(1, description="What the height of the cosine is multiplied by at each restart.")
    final_factor: Fraction = Field(0.0, description="The rate at the end of a period, as a share of `lr`.")


class ExponentialSettings(_PeriodicSettings):
    """After the warm-up the rate falls by a factor over each period."""

    target = "raytrain.optim.schedules:Exponential"
    kind: Literal["exponential"] = "exponential"
    factor: Factor = Field(0.5, description="What the rate is multiplied by over one period.")
    staircase: bool = Field(False, description="Fall all at once at the end of each period, instead of smoothly.")


class PlateauSettings(ScheduleSettings):
    """The rate falls by a factor when `eval.metric` stops improving."""

    target = "raytrain.optim.schedules:Plateau"
    kind: Literal["plateau"] = "plateau"
    factor: Factor = Field(0.25, description="What the rate is multiplied by at each fall.")
    patience: Whole = Field(
        0, description="The rate falls after more than this many validations in a row without a new best."
    )


class CustomScheduleSettings(ScheduleSettings, Custom):
    """Your own function that takes `step`, `epoch` or `steps` and returns the factor, or a scheduler like torch's."""

    target = "raytrain.optim.custom_schedule:CustomSchedule"
    interval: Literal["step", "epoch"] = Field("step", description="How often a scheduler like torch's is stepped.")
