"""The `optimizer` section."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from raytrain.config.fields import Count, NonNegative, Positive, Share, Whole
from raytrain.config.schedules import ConstantSettings, ScheduleSettings
from raytrain.config.section import Choice, Custom, Selection, merge


class FreezeSettings(Selection):
    """The parameters to keep frozen, for the whole run or at its start."""

    replaces: ClassVar = {"until_step": ("until_epoch",), "until_epoch": ("until_step",)}
    until_step: Whole | None = Field(None, description="The parameters start to train once this many steps are done.")
    until_epoch: NonNegative | None = Field(
        None, description="They start to train once this many epochs are done. With neither key, they never do."
    )

    def is_active(self, step: int, epoch: float) -> bool:
        """Whether the parameters are still frozen after this many steps and epochs."""
        limits = ((step, self.until_step), (epoch, self.until_epoch))
        return all(limit is None or done < limit for done, limit in limits)


class GroupSettings(Selection):
    """One group of parameters with settings of its own. NAME is any name that you choose."""

    replaces: ClassVar = {"lr": ("lr_factor",), "lr_factor": ("lr",)}
    lr: NonNegative | None = Field(None, description="The group's own learning rate, which the schedule then scales.")
    lr_factor: NonNegative = Field(1.0, description="The group's learning rate, as a multiple of `optimizer.lr`.")
    weight_decay: NonNegative | None = Field(
        None, description="The group's weight decay. Unset: `optimizer.weight_decay`."
    )
    until_step: Whole | None = Field(None, description="Keep the group frozen until this many steps are done.")
    until_epoch: NonNegative | None = Field(None, description="Keep the group frozen until this many epochs are done.")


class AverageSettings(Choice):
    """Keeps an average of the weights, which is evaluated in their place (see `eval.weights`)."""

    kind: str = "moving"


class MovingAverageSettings(AverageSettings):
    """An exponential moving average. Early on it is the plain mean, so that the initial weights fade quickly."""

    target = "raytrain.optim.averaging:MovingAverage"
    kind: Literal["moving"] = "moving"
    decay: Share = Field(0.999, description="The share of the old average that is kept at each update.")
    start_step: Whole = Field(0, description="The step at which averaging begins.")


class TriggeredAverageSettings(AverageSettings):
    """The mean of all weights since validation stopped improving (Merity, Keskar and Socher, 2018)."""

    target = "raytrain.optim.averaging:TriggeredAverage"
    kind: Literal["triggered"] = "triggered"
    window: Count = Field(
        5,
        description="Averaging begins when a validation is worse than the best earlier one, leaving out the most "
        "recent `window` validations.",
    )


class OptimizerSettings(Choice):
    """The optimizer, with its learning rate, weight decay and gradient clipping."""

    kind: str = "adam"
    lr: NonNegative = Field(1e-3, description="The learning rate, which the schedule then scales.")
    weight_decay: NonNegative = Field(
        0.0,
        description="The weight decay. It is decoupled for `adamw` and `muon`, and added "
        "to the gradient for the others.",
    )
    decay: Literal["all", "matrices"] = Field(
        "all", description="Which parameters weight decay applies to. `matrices` leaves out biases and norms."
    )
    clip: NonNegative | None = Field(
        None, description="The limit that gradients are clipped to. Unset or 0: no clipping."
    )
    clip_kind: Literal["norm", "tensor_norm", "value"] = Field(
        "norm",
        description="What `clip` limits: the norm of all gradients together, the norm of each tensor, or each single "
        "value.",
    )
    schedule: ScheduleSettings = Field(default_factory=ConstantSettings)
    freeze: FreezeSettings | None = None
    groups: dict[str, GroupSettings] = Field(
        {},
        description="Named groups of parameters with settings of their own. A parameter joins the first group that "
        "selects it.",
    )
    average: AverageSettings | None = None
    phases: dict[str, dict[str, Any]] = Field(
        {},
        description="Maps the name of a phase to the optimizer keys that differ for it, "
        "as in `{generator: {lr: 1e-4}}`.",
    )

    def for_phase(self, name: str) -> "OptimizerSettings":
        """Returns the shared settings with this phase's own merged over them."""
        shared = {**self.values(), "phases": {}}
        return OptimizerSettings.model_validate(merge(OptimizerSettings, shared, self.phases.get(name, {})))

    def freezes(self) -> list[FreezeSettings]:
        """Lists `freeze`, and a rule like it for each group that starts frozen."""
        thawing = [group for group in self.groups.values() if group.until_step or group.until_epoch]
        own = [FreezeSettings(**group.model_dump(include=set(FreezeSettings.model_fields))) for group in thawing]
        return [self.freeze, *own] if self.freeze else own


class SgdSettings(OptimizerSettings):
    """Stochastic gradient descent."""

    target = "raytrain.optim.kinds:sgd"
    kind: Literal["sgd", "momentum"] = "sgd"
    momentum: Share | None = Field(
        None, description="The momentum. Unset: 0.9 for the kind `momentum` or with `nesterov`, and otherwise 0."
    )
    nesterov: bool = Field(False, description="Use Nesterov's form of momentum.")


class AdamSettings(OptimizerSettings):
    """Adam, and Adam with decoupled weight decay."""

    target = "raytrain.optim.kinds:adam"
    kind: Literal["adam", "adamw"] = "adam"
    betas: tuple[Share, Share] = Field((0.9, 0.999), description="The decay rates of the first and second moments.")
    eps: Positive = Field(1e-8, description="The small number that is added to the denominator.")


class RmspropSettings(OptimizerSettings):
    """RMSprop, as torch defines it."""

    target = "raytrain.optim.kinds:rmsprop"
    kind: Literal["rmsprop"] = "rmsprop"
    alpha: Share = Field(0.99, description="The decay rate of the gradient's mean square.")
    momentum: Share = Field(0.0, description="The momentum of the update.")
    eps: Positive = Field(1e-8, description="The small number that is added to the denominator.")


class MuonSettings(OptimizerSettings):
    """Muon (Jordan et al., 2024) for hidden matrices and kernels, and AdamW for embeddings, the output and vectors."""

    target = "raytrain.optim.muon:muon"
    kind: Literal["muon"] = "muon"
    momentum: Annotated[Share, Field(gt=0)] = Field(0.95, description="Muon's momentum, in Nesterov's form.")
    betas: tuple[Share, Share] = Field((0.9, 0.999), description="The `betas` of the parameters that AdamW updates.")
    eps: Positive = Field(1e-8, description="The `eps` of the parameters that AdamW updates.")


class CustomOptimizerSettings(OptimizerSettings, Custom):
    """Any `torch.optim.Optimizer`, called with the parameters, `lr` and `args`."""
