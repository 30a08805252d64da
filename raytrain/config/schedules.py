"""The `optimizer.schedule` section."""

from typing import Annotated, Literal

from pydantic import Field

from raytrain.config.section import Choice, Count, Fraction, Positive, Whole

Factor = Annotated[Positive, Field(le=1)]


class ScheduleSettings(Choice):
    kind: str = "constant"
    warmup_steps: Whole = Field(0, description="Steps over which the rate first rises in a line to its full value.")
    steps: Count | None = Field(
        None, description="Its length, warm-up included. Unset: the length of the run at its first launch."
    )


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


class PlateauSettings(ScheduleSettings):
    """The rate falls by a factor when `eval.metric` stops improving."""

    target = "raytrain.optim.schedules:Plateau"
    kind: Literal["plateau"] = "plateau"
    factor: Factor = Field(0.25, description="What the rate is multiplied by.")
    patience: Whole = Field(0, description="Validations in a row without a new best that are let pass.")
