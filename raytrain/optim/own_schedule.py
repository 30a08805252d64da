"""A user's schedule: a function of the step, or a scheduler like torch's."""

import inspect
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch

from raytrain.config.importing import construct, implementation, require_fit, wanted_by
from raytrain.config.schedules import CustomScheduleSettings
from raytrain.config.section import SettingError
from raytrain.errors import InputError
from raytrain.optim.schedules import Schedule, Span


class OwnSchedule(Schedule[CustomScheduleSettings]):
    def __init__(self, settings: CustomScheduleSettings, span: Span, rate: float = 1.0) -> None:
        super().__init__(settings, span, rate)
        own = implementation(settings)
        self._facts = {"steps": self.steps, "steps_per_epoch": span.epoch_steps}
        self._function: Callable[..., Any] = own
        self._arguments = settings.arguments()
        if "optimizer" in inspect.signature(own).parameters:
            self._function, self._arguments = _Replay(settings, rate, self._facts), {}
        elif isinstance(own, type):
            self._function, self._arguments = construct(settings, offered=self._facts), {}
        self._wanted = list(wanted_by(self._function, {"step": 0, "epoch": 0, **self._facts}))
        require_fit(self._function, settings.kind, (), {**dict.fromkeys(self._wanted), **self._arguments})

    def shape(self, step: int, epoch: int) -> float:
        offered = {"step": step, "epoch": epoch, **self._facts}
        factor = self._function(**{**{name: offered[name] for name in self._wanted}, **self._arguments})
        if factor is None or not 0 <= float(factor) < math.inf:
            raise InputError(f"{self.settings.kind} gave {factor} at step {step}. Return a factor of 0 or more.")
        return float(factor)


class _Replay:
    """Steps the scheduler on a spare optimizer. A resume steps it again from 0, so nothing of it is saved."""

    def __init__(self, settings: CustomScheduleSettings, rate: float, facts: dict[str, Any]) -> None:
        self._settings, self._rate, self._facts = settings, rate or 1.0, facts
        self._restart()
        if isinstance(self._scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise SettingError("kind", "cannot be ReduceLROnPlateau, whose state could not be saved. Use plateau.")

    def __call__(self, step: int, epoch: int) -> float:
        wanted = step if self._settings.interval == "step" else epoch
        if wanted < self._done:
            self._restart()
        while self._done < wanted:
            with warnings.catch_warnings(action="ignore"):  # That the spare optimizer takes no steps.
                self._scheduler.step()
            self._done += 1
        return float(self._spare.param_groups[0]["lr"]) / self._rate

    def _restart(self) -> None:
        self._spare, self._done = torch.optim.SGD([torch.zeros(1, requires_grad=True)], self._rate), 0
        offered = {"steps": self._facts["steps"], "optimizer": self._spare}
        self._scheduler = construct(self._settings, offered=offered)
