"""The `optimizer` section."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from raytrain.config.merging import merge
from raytrain.config.patterns import Selection
from raytrain.config.schedules import ConstantSettings, ScheduleSettings
from raytrain.config.section import Choice, Count, Custom, NonNegative, Positive, Share, Whole


class FreezeSettings(Selection):
    replaces: ClassVar = {"until_step": ("until_epoch",), "until_epoch": ("until_step",)}
    until_step: Whole | None = Field(None, description="They train once this many steps are done.")
    until_epoch: NonNegative | None = Field(None, description="Or this many epochs. With neither, they never train.")

    def holds(self, step: int, epoch: float) -> bool:
        limits = ((step, self.until_step), (epoch, self.until_epoch))
        return all(limit is None or done < limit for done, limit in limits)


class GroupSettings(Selection):
    replaces: ClassVar = {"lr": ("lr_factor",), "lr_factor": ("lr",)}
    lr: NonNegative | None = Field(None, description="Its own rate, before the schedule.")
    lr_factor: NonNegative = Field(1.0, description="Its rate as a multiple of `optimizer.lr`.")
    weight_decay: NonNegative | None = Field(None, description="Unset: the optimizer's.")
    until_step: Whole | None = Field(None, description="Frozen until this many steps are done.")
    until_epoch: NonNegative | None = Field(None, description="Or this many epochs.")


class AverageSettings(Choice):
    kind: str = "moving"


class MovingAverageSettings(AverageSettings):
    """An exponential moving average. Early on it is the plain mean, so that the first weights fade at once."""

    target = "raytrain.optim.averaging:MovingAverage"
    kind: Literal["moving"] = "moving"
    decay: Share = Field(0.999, description="The old average's share at each update.")
    start_step: Whole = Field(0, description="Steps before it begins.")


class TriggeredAverageSettings(AverageSettings):
    """The mean of all weights since validation stopped improving (Merity, Keskar and Socher, 2018)."""

    target = "raytrain.optim.averaging:TriggeredAverage"
    kind: Literal["triggered"] = "triggered"
    window: Count = Field(
        5, description="It begins at a validation that is worse than the best before the last this many."
    )


class OptimizerSettings(Choice):
    kind: str = "adam"
    lr: NonNegative = Field(1e-3, description="The learning rate, before the schedule.")
    weight_decay: NonNegative = Field(
        0.0, description="Decoupled for `adamw` and `muon`; added to the gradient for the others."
    )
    decay: Literal["all", "matrices"] = Field("all", description="`matrices` spares biases and norms from decay.")
    clip: NonNegative | None = Field(None, description="The limit on gradients. Unset or 0: none.")
    clip_kind: Literal["norm", "tensor_norm", "value"] = Field(
        "norm", description="What is limited: the norm of all gradients together, of each tensor, or each number."
    )
    schedule: ScheduleSettings = Field(default_factory=ConstantSettings)
    freeze: FreezeSettings | None = None
    groups: dict[str, GroupSettings] = Field(
        {}, description="Parameters with settings of their own. Each joins the first that takes it."
    )
    average: AverageSettings | None = None
    phases: dict[str, dict[str, Any]] = Field({}, description="For a phase's name, the keys above that differ for it.")

    def for_phase(self, name: str) -> "OptimizerSettings":
        shared = {**self.values(), "phases": {}}
        return OptimizerSettings.model_validate(merge(OptimizerSettings, shared, self.phases.get(name, {})))

    def freezes(self) -> list[FreezeSettings]:
        thawing = [group for group in self.groups.values() if group.until_step or group.until_epoch]
        own = [FreezeSettings(**group.model_dump(include=set(FreezeSettings.model_fields))) for group in thawing]
        return [self.freeze, *own] if self.freeze else own


class SgdSettings(OptimizerSettings):
    """Stochastic gradient descent."""

    target = "raytrain.optim.kinds:sgd"
    kind: Literal["sgd", "momentum"] = "sgd"
    momentum: Share | None = Field(None, description="Unset: 0.9 for `momentum` or with `nesterov`, and else 0.")
    nesterov: bool = Field(False, description="Use Nesterov's form of momentum.")


class AdamSettings(OptimizerSettings):
    """Adam, and Adam with decoupled weight decay."""

    target = "raytrain.optim.kinds:adam"
    kind: Literal["adam", "adamw"] = "adam"
    betas: tuple[Share, Share] = Field((0.9, 0.999), description="The decay rates of the two moments.")
    eps: Positive = Field(1e-8, description="Added to the denominator.")


class RmspropSettings(OptimizerSettings):
    """RMSprop, as torch defines it."""

    target = "raytrain.optim.kinds:rmsprop"
    kind: Literal["rmsprop"] = "rmsprop"
    alpha: Share = Field(0.99, description="The decay rate of the mean square.")
    momentum: Share = Field(0.0, description="The decay rate of the update.")
    eps: Positive = Field(1e-8, description="Added to the denominator.")


class MuonSettings(OptimizerSettings):
    """Muon (Jordan et al., 2024) for hidden matrices and kernels, and AdamW for embeddings, the output and vectors."""

    target = "raytrain.optim.muon:muon"
    kind: Literal["muon"] = "muon"
    momentum: Annotated[Share, Field(gt=0)] = Field(0.95, description="Muon's, in Nesterov's form.")
    betas: tuple[Share, Share] = Field((0.9, 0.999), description="AdamW's.")
    eps: Positive = Field(1e-8, description="AdamW's.")


class CustomOptimizerSettings(OptimizerSettings, Custom):
    """Any `torch.optim.Optimizer`, called with the parameters, `lr` and `args`."""
