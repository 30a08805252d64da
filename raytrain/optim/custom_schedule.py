"""A user's learning-rate schedule: a function of the step, or a scheduler like torch's."""

import inspect
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from raytrain.config.importing import accepted_arguments, check_arguments, implementation, instantiate
from raytrain.config.schedules import CustomScheduleSettings
from raytrain.config.section import SettingError
from raytrain.errors import InputError
from raytrain.optim.schedules import Schedule, Span


class CustomSchedule(Schedule[CustomScheduleSettings]):
    """Asks the user's code for the factor, passing whichever of the step, the epoch and the lengths it names."""

    def __init__(self, settings: CustomScheduleSettings, span: Span, lr: float = 1.0) -> None:
        super().__init__(settings, span, lr)
        self._lengths = {"steps": self.steps, "steps_per_epoch": span.epoch_steps}
        self._function: Callable[..., Any] = implementation(settings)
        self._arguments = {}
        if "optimizer" in inspect.signature(self._function).parameters:
            self._function = _SchedulerReplay(settings, lr or 1.0, self.steps)
        elif isinstance(self._function, type):
            self._function = instantiate(settings, optional=self._lengths)
        else:
            self._arguments = settings.arguments()
        self._wanted = accepted_arguments(self._function, {"step": 0, "epoch": 0, **self._lengths})
        check_arguments(self._function, settings.kind, (), self._wanted | self._arguments)

    def shape(self, step: int, epoch: int) -> float:
        offered = {"step": step, "epoch": epoch, **self._lengths}
        arguments = {name: offered[name] for name in self._wanted} | self._arguments
        factor = self._function(**arguments)
        if factor is None or not 0 <= float(factor) < math.inf:
            raise InputError(f"{self.settings.kind} gave {factor} at step {step}. Return a factor of 0 or more.")
        return float(factor)


@dataclass
class _SchedulerReplay:
    """Turns a torch scheduler into a function of the step, by stepping it on a dummy optimizer.

    A resume steps it again from 0, so nothing of it is saved.
    """

    settings: CustomScheduleSettings
    lr: float
    steps: int

    def __post_init__(self) -> None:
        self._restart()
        if isinstance(self._scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise SettingError("kind", "cannot be ReduceLROnPlateau, whose state could not be saved. Use plateau.")

    def __call__(self, step: int, epoch: int) -> float:
        target = step if self.settings.interval == "step" else epoch
        if target < self._done:
            self._restart()
        while self._done < target:
            with warnings.catch_warnings(action="ignore"):  # torch warns that the optimizer has taken no step.
                self._scheduler.step()
            self._done += 1
        return float(self._dummy.param_groups[0]["lr"]) / self.lr

    def _restart(self) -> None:
        self._done = 0
        self._dummy = torch.optim.SGD([torch.zeros(1, requires_grad=True)], self.lr)
        self._scheduler = instantiate(self.settings, optional={"steps": self.steps, "optimizer": self._dummy})
