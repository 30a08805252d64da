"""The `task.attack` and `eval.attack` sections."""

from typing import ClassVar, Literal

from pydantic import Field

from raytrain.config.section import Choice, Count, NonNegative, Positive, SettingError


class AttackSettings(Choice):
    kind_bound: ClassVar = ("step_size", "random_start")
    kind: str = "pgd"
    epsilon: NonNegative | None = Field(
        None, description="The largest change, where pixels run from 0 to 1. Unset in `eval.attack`: the task's."
    )
    norm: Literal["linf", "l2"] | None = Field(None, description="`linf` or `l2`. Unset: the task's, or else `linf`.")
    step_size: Positive | None = Field(
        None, description="Unset: ε for `fgsm`, 1.25 ε with a random start, and 2.5 ε over the steps for `pgd`."
    )
    random_start: bool | None = Field(None, description="Start anywhere within ε. Unset: on for `pgd` only.")
    restarts: Count = Field(1, description="Tries. An image is robust only if it withstands them all.")

    def require_usable(self, key: str) -> None:
        """Called once anything inherited has been filled in. `key` is this section's own."""
        if self.epsilon is None:
            raise SettingError(f"{key}.epsilon", "is missing. Set it in pixel units, as in 8/255.")
        for name, value in (("epsilon", self.epsilon), ("step_size", self.step_size)):
            if self.norm != "l2" and value and value > 1:
                problem = f"cannot be {value:g}: pixels run from 0 to 1. Did you mean {value:g}/255?"
                raise SettingError(f"{key}.{name}", problem)


class FgsmSettings(AttackSettings):
    """One step along the gradient (Goodfellow et al., 2015), or from a random start (Wong et al., 2020)."""

    kind: Literal["fgsm"] = "fgsm"


class PgdSettings(AttackSettings):
    """Projected gradient descent (Madry et al., 2018)."""

    kind: Literal["pgd"] = "pgd"
    steps: Count = Field(20, description="Steps in each try.")
