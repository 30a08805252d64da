"""The `task.attack` and `eval.attack` sections."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from raytrain.config.section import Choice, Count, NonNegative, Positive, SettingError

# Lets 0.0157 stand for 4/255.
_ROUNDING = 0.99


class AttackSettings(Choice):
    kind_bound: ClassVar = ("step_size", "random_start")
    kind: str = "pgd"
    epsilon: NonNegative | None = Field(
        None, description="The largest change, where pixels run from 0 to 1. Unset in `eval.attack`: the task's."
    )
    norm: Literal["linf", "l2"] | None = Field(None, description="`linf` or `l2`. Unset: the task's, or else `linf`.")
    step_size: Positive | None = Field(
        None,
        description="Unset, or inherited from an attack that it suits no longer: ε for `fgsm`, 1.25 ε with a random "
        "start, and 2.5 ε over the steps for `pgd`. In `eval.attack`, the steps must add up to ε or more.",
    )
    random_start: bool | None = Field(None, description="Start anywhere within ε. Unset: on for `pgd` only.")
    restarts: Count = Field(1, description="Tries. An image is robust only if it withstands them all.")

    @property
    def is_l2(self) -> bool:
        return self.norm == "l2"

    @property
    def step_count(self) -> int:
        return 1

    def resolved(self) -> dict[str, Any]:
        """The attack as it runs, with nothing left unset."""
        epsilon = self.epsilon or 0.0
        iterative = self.kind == "pgd"
        random_start = iterative if self.random_start is None else self.random_start
        reach = 2.5 if iterative else 1.25 if random_start else 1
        return {
            "kind": self.kind,
            "norm": self.norm or "linf",
            "epsilon": epsilon,
            "steps": self.step_count,
            "step_size": self.step_size or reach * epsilon / self.step_count,
            "random_start": random_start,
            "restarts": self.restarts,
        }

    def falls_short(self) -> bool:
        """Whether all of its steps in one direction stay inside the ball."""
        return self.step_size is not None and self.step_size * self.step_count < _ROUNDING * (self.epsilon or 0)

    def shortfall(self) -> str:
        """Continues a sentence that starts with the key of the step size."""
        return (
            f"is too small: {self.step_count} × {self.step_size:g} cannot reach epsilon={self.epsilon:g}, so the model "
            "would seem more robust than it is. Remove it, and it is derived from epsilon."
        )

    def require_usable(self, key: str) -> None:
        """Called once anything inherited has been filled in. `key` is this section's own."""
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
    steps: Count = Field(20, description="Steps in each try.")

    @property
    def step_count(self) -> int:
        return self.steps


def attack_text(resolved: dict[str, Any]) -> str:
    """As it is printed beside a robust accuracy."""
    return "{kind}, {norm}, epsilon {epsilon:.4g}, steps {steps} of {step_size:.4g}, restarts {restarts}".format(
        **resolved
    ) + (", from a random start" if resolved["random_start"] else "")
