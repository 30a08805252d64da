"""The `task.attack` and `eval.attack` sections."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PlainValidator, TypeAdapter, ValidationError, model_validator

from raytrain.config.fields import Count, Number, Positive, as_list
from raytrain.config.section import Choice, Custom, SettingError
from raytrain.redaction import redact_settings

# Lets 0.0157 stand for 4/255.
_ROUNDING = 0.99


def _one_or_several(value: Any) -> float | list[float] | None:
    if value is None:
        return None
    try:
        epsilons = sorted(set(TypeAdapter(list[Annotated[Number, Field(ge=0)]]).validate_python(as_list(value))))
    except ValidationError:
        epsilons = []
    if not epsilons:
        raise ValueError(f"should be a number from 0 up, a fraction such as 8/255, or a list of those, not {value!r}.")
    if len({f"{epsilon:.4g}" for epsilon in epsilons}) < len(epsilons):
        raise ValueError("has two numbers that agree in their first four digits. Keep one.")
    return epsilons if len(epsilons) > 1 else epsilons[0]


class AttackSettings(Choice):
    """An adversarial attack on images. A classifier trains on `task.attack`, and is scored under `eval.attack`."""

    kind_specific: ClassVar = ("step_size", "random_start", "steps", "args")
    kind: str = "pgd"
    epsilon: Annotated[float | list[float] | None, PlainValidator(_one_or_several)] = Field(
        None,
        description="ε, the largest change to an image, where pixels run from 0 to 1. `eval.attack` also takes a "
        "list, for a curve. Unset there: that of `task.attack`.",
    )
    norm: Literal["linf", "l2"] | None = Field(
        None,
        description="The norm that ε is measured in, `linf` or `l2`. Unset: that of `task.attack`, or else `linf`.",
    )
    step_size: Positive | None = Field(
        None,
        description="The size of one step of the attack. Unset: ε for `fgsm` (1.25 ε with a random start), 2.5 ε "
        "divided by `steps` for `pgd`, and at first 2 ε for `apgd`. An inherited value counts as unset once it no "
        "longer suits the attack. In `eval.attack`, the steps must add up to ε or more.",
    )
    random_start: bool | None = Field(
        None, description="Start from a random point within ε of the image. Unset: on for `pgd` and `apgd`."
    )
    restarts: Count = Field(
        1, description="How many times the attack is tried. An image counts as robust only if it withstands every try."
    )

    @property
    def is_l2(self) -> bool:
        return self.norm == "l2"

    @property
    def step_count(self) -> int:
        return 1

    @property
    def epsilons(self) -> list[float]:
        return list(as_list(self.epsilon or 0.0))

    def at_each_epsilon(self) -> list[Self]:
        return [self.model_copy(update={"epsilon": epsilon}) for epsilon in self.epsilons]

    def resolved(self) -> dict[str, Any]:
        """Returns the attack as it runs, with nothing left unset. With several ε, it has several step sizes."""
        each = [attack._resolved() for attack in self.at_each_epsilon()]
        lists = {key: [values[key] for values in each] for key in ("epsilon", "step_size") if key in each[0]}
        return each[0] | lists if len(each) > 1 else each[0]

    def _resolved(self) -> dict[str, Any]:
        (epsilon,) = self.epsilons
        iterative = self.kind != "fgsm"
        random_start = iterative if self.random_start is None else self.random_start
        if self.kind == "apgd":
            reach: float = 2 * self.step_count
        elif iterative:
            reach = 2.5
        elif random_start:
            reach = 1.25
        else:
            reach = 1
        return {
            "kind": self.kind,
            "norm": self.norm or "linf",
            "epsilon": epsilon,
            "steps": self.step_count,
            "step_size": self.step_size or reach * epsilon / self.step_count,
            "random_start": random_start,
            "restarts": self.restarts,
        }

    def cannot_reach_epsilon(self) -> bool:
        """Whether all of its steps in one direction would still end inside the ball of radius ε."""
        return self.step_size is not None and self.step_size * self.step_count < _ROUNDING * self.epsilons[-1]

    def require_usable(self, key: str) -> None:
        """Refuses a missing or impossible ε, once inherited keys are filled in. `key` is this section's own."""
        if self.epsilon is None:
            raise SettingError(f"{key}.epsilon", "is missing. Set it in pixel units, as in 8/255.")
        for name, value in (("epsilon", self.epsilons[-1]), ("step_size", self.step_size)):
            if not self.is_l2 and value and value > 1:
                problem = f"cannot be {value:g}: pixels run from 0 to 1. Did you mean {value:g}/255?"
                raise SettingError(f"{key}.{name}", problem)


class FgsmSettings(AttackSettings):
    """One step along the gradient (Goodfellow et al., 2015), or from a random start (Wong et al., 2020)."""

    kind: Literal["fgsm"] = "fgsm"


class PgdSettings(AttackSettings):
    """Projected gradient descent (Madry et al., 2018)."""

    kind: Literal["pgd"] = "pgd"
    steps: Count = Field(20, description="The gradient steps in each try.")

    @property
    def step_count(self) -> int:
        return self.steps


class ApgdSettings(AttackSettings):
    """Auto-PGD, which finds its own step size for each image (Croce and Hein, 2020)."""

    kind: Literal["apgd"] = "apgd"
    steps: Count = Field(100, description="The gradient steps in each try.")
    loss: Literal["cross_entropy", "dlr"] = Field(
        "cross_entropy", description="What it raises. `dlr` also works where the cross-entropy's gradient vanishes."
    )

    @property
    def step_count(self) -> int:
        return self.steps

    def _resolved(self) -> dict[str, Any]:
        return {**super()._resolved(), "loss": self.loss}


class CustomAttackSettings(AttackSettings, Custom):
    """Your own function, or a class such as `torchattacks:APGDT`. It gets ε and the norm, and the rest in `args`."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        for key in ("step_size", "random_start"):
            if getattr(self, key) is not None:
                raise SettingError(key, f"is for the built-in attacks. Give {self.kind} its own in args.")
        if given := self.args.keys() & {"eps", "epsilon", "norm"}:
            raise SettingError(f"args.{min(given)}", "would not be the one that is reported. Set it beside args.")
        return self

    def _resolved(self) -> dict[str, Any]:
        values = {
            "kind": self.kind,
            "norm": self.norm or "linf",
            "epsilon": self.epsilons[0],
            "restarts": self.restarts,
        }
        return {**values, "args": redact_settings(self.args, "args")}


def attack_text(resolved: dict[str, Any]) -> str:
    """Describes a resolved attack in the words that are printed beside a robust accuracy."""

    def numbers(key: str) -> str:
        return " / ".join(f"{value:.4g}" for value in as_list(resolved[key]))

    parts = [resolved["kind"], resolved["norm"], f"epsilon {numbers('epsilon')}"]
    if "steps" in resolved:
        parts.append(f"steps {resolved['steps']} of {numbers('step_size')}")
    parts += [f"{key} {value}" for key, value in resolved.get("args", {}).items()]
    if "loss" in resolved:
        parts.append(f"loss {resolved['loss']}")
    parts.append(f"restarts {resolved['restarts']}")
    if resolved.get("random_start"):
        parts.append("from a random start")
    return ", ".join(parts)
