"""The `sweep` section, which only `raytrain sweep` reads."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from raytrain.config.fields import LISTED, Arguments, Count, Positive, Whole
from raytrain.config.section import Section, SettingError

MAX_TRIALS = 1000

_Share = Annotated[Positive, Field(lt=1)]


class SweepSettings(Section):
    """Which trials `raytrain sweep` runs. Other commands pass over this section of a file."""

    over: Arguments = Field(
        {},
        description="What the command line's `KEY=VALUE` would say, as in `{optimizer.lr: [0.1, 0.01]}`: for each "
        "key a list of choices, a range, or one value for all trials.",
    )
    trials: Annotated[Count, Field(le=MAX_TRIALS)] | None = Field(
        None, description="How many trials to run. Unset: the whole grid, or 20 if a key has a range."
    )
    parallel: Count | None = Field(
        None, description="How many trials train at once. It changes no result. Unset: as many as there is room for."
    )
    sampler: Literal["grid", "random", "qmc", "tpe", "gp"] | None = Field(
        None,
        description="What draws the trials. All but `grid` are Optuna's samplers. Unset: `grid`, or `tpe` if a key "
        "has a range.",
    )
    seed: Whole = Field(0, description="Decides what the sampler draws. The trials train with `run.seed`.")
    wave: Count = Field(
        8, description="`tpe` and `gp` draw this many trials, and learn from their results before they draw more."
    )
    stop_early: bool = Field(
        False, description="Successive halving: pause all trials at each of `rungs`, and go on with only the best."
    )
    rungs: Annotated[list[_Share], Field(min_length=1), LISTED] | None = Field(
        None,
        description="The shares of its steps after which a trial pauses. Unset: 1/3, before that 1/9 with 9 trials "
        "or more, and 1/27 with 27 or more.",
    )
    keep: _Share = Field(1 / 3, description="The share of the trials that goes on from each rung, rounded up.")

    @model_validator(mode="after")
    def _check_rungs(self) -> Self:
        if self.rungs and not self.stop_early:
            raise SettingError("rungs", "do nothing without sweep.stop_early=true. Set it, or remove them.")
        if self.rungs and self.rungs != sorted(set(self.rungs)):
            raise SettingError("rungs", "must rise, as in [0.1, 0.3]. Sort them.")
        return self
