"""The `optimizer` section."""

from typing import Any, Literal

from pydantic import Field

from raytrain.config.merging import merge
from raytrain.config.schedules import ConstantSettings, ScheduleSettings
from raytrain.config.section import Choice, NonNegative, Positive, Share


class OptimizerSettings(Choice):
    kind: str = "adam"
    lr: NonNegative = Field(1e-3, description="The learning rate, before the schedule.")
    weight_decay: NonNegative = Field(0.0, description="Decoupled for `adamw`; added to the gradient for the others.")
    decay: Literal["all", "matrices"] = Field("all", description="`matrices` spares biases and norms from decay.")
    clip: NonNegative | None = Field(None, description="The largest global norm of a gradient. Unset or 0: no limit.")
    schedule: ScheduleSettings = Field(default_factory=ConstantSettings)
    phases: dict[str, dict[str, Any]] = Field({}, description="For a phase's name, the keys above that differ for it.")

    def for_phase(self, name: str) -> "OptimizerSettings":
        shared = {**self.values(), "phases": {}}
        return OptimizerSettings.model_validate(merge(OptimizerSettings, shared, self.phases.get(name, {})))


class SgdSettings(OptimizerSettings):
    """Stochastic gradient descent."""

    kind: Literal["sgd", "momentum"] = "sgd"
    momentum: Share | None = Field(None, description="Unset: 0.9 for `momentum` or with `nesterov`, and else 0.")
    nesterov: bool = Field(False, description="Use Nesterov's form of momentum.")


class AdamSettings(OptimizerSettings):
    """Adam, and Adam with decoupled weight decay."""

    kind: Literal["adam", "adamw"] = "adam"
    betas: tuple[Share, Share] = Field((0.9, 0.999), description="The decay rates of the two moments.")
    eps: Positive = Field(1e-8, description="Added to the denominator.")
