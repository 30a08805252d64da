"""The `task.attack` and `eval.attack` sections."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from raytrain.config.fields import Count, NonNegative, Positive
from raytrain.config.section import Choice, SettingError

# Lets 0.0157 stand for 4/255.
_ROUNDING = 0.99


class AttackSettings(Choice):
    """An adversarial attack on images. A classifier trains on `task.attack`, and is scored under `eval.attack`."""

    kind_specific: ClassVar = ("step_size", "random_start")
    kind: str = "pgd"
    epsilon: NonNegative | None = Field(
        None,
        description="ε, the largest change to an image, where pixels run from 0 to 1. Unset in `eval.attack`: that "
        "of `task.attack`.",
    )
    norm: Literal["linf", "l2"] | None = Field(
        None,
        description="The norm that ε is measured in, `linf` or `l2`. Unset: that of `task.attack`, or else `linf`.",
    )
    step_size: Positive | None = Field(
        None,
        description="The size of one step of the attack. Unset: ε for `fgsm` (1.25 ε with a random start), and 2.5 ε "
        "divided by `steps` for `pgd`. An inherited value counts as unset once it no longer suits the attack. In "
        "`eval.attack`, the steps must add up to ε or more.",
    )
    random_start: bool | None = Field(
        None, description="Start from a random point within ε of the image. Unset: on for `pgd` only."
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

    def resolved(self) -> dict[str, Any]:
        """Returns the attack as it runs, with nothing left unset."""
        epsilon = self.epsilon or 0.0
        iterative = self.kind == "pgd"
        random_start = iterative if self.random_start is None else self.random_start
        if iterative:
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
        return self.step_size is not None and self.step_size * self.step_count < _ROUNDING * (self.epsilon or 0)

    def require_usable(self, key: str) -> None:
        """Refuses a missing or impossible ε, once inherited keys are filled in. `key` is this section's own."""
        if self.epsilon is None:
            raise SettingError(f"{key}.epsilon", "is missing. Set it in pixel units, as in 8/255.")
        for name, value in (("epsilon", self.epsilon), ("step_size", self.step_size)):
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


def attack_text(resolved: dict[str, Any]) -> str:
    """Describes a resolved attack in the words that are printed beside a robust accuracy."""
    template = "{kind}, {norm}, epsilon {epsilon:.4g}, steps {steps} of {step_size:.4g}, restarts {restarts}"
    if resolved["random_start"]:
        template += ", from a random start"
    return template.format(**resolved)
