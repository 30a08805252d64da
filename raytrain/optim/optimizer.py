"""One phase's optimizer, with its schedule and clipping. Its state is saved under the parameters' names."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.config.importing import implementation
from raytrain.config.optimizers import AdamSettings, OptimizerSettings, SgdSettings
from raytrain.errors import InputError
from raytrain.optim.schedules import Schedule


class Optimizer:
    def __init__(self, settings: OptimizerSettings, parameters: dict[str, nn.Parameter], run_steps: int) -> None:
        self.settings, self.parameters = settings, parameters
        self.schedule: Schedule[Any] = implementation(settings.schedule)(settings.schedule, run_steps)
        self._inner = _torch_optimizer(settings, parameters.values())

    def rate(self, step: int, epoch: int) -> float:
        return self.settings.lr * self.schedule.factor(step, epoch)

    def gradient_norm(self) -> Tensor:
        return nn.utils.get_total_norm([each.grad for each in self.parameters.values() if each.grad is not None])

    def step(self, rate: float, gradient_norm: Tensor) -> None:
        if self.settings.clip:
            nn.utils.clip_grads_with_norm_(self.parameters.values(), self.settings.clip, gradient_norm)
        for group in self._inner.param_groups:
            group["lr"] = rate
        self._inner.step()

    def state_keys(self) -> set[str]:
        """What this kind of optimizer keeps for each parameter, found by stepping one on a spare."""
        spare = nn.Parameter(torch.zeros(2, 2))
        spare.grad = torch.ones_like(spare)
        probe = _torch_optimizer(self.settings, [spare])
        probe.step()
        return {key for key, value in probe.state[spare].items() if value is not None}

    def tensors(self) -> dict[str, Tensor]:
        state = self._inner.state
        return {
            f"{name}/{key}": value
            for name, parameter in self.parameters.items()
            for key, value in state.get(parameter, {}).items()
            if value is not None
        }

    def load(self, tensors: dict[str, Tensor]) -> None:
        """Takes the state after at least one update. Every key must be there, and no other."""
        keys = self.state_keys()
        expected = {f"{name}/{key}" for name in self.parameters for key in keys}
        for problem, names in (("lacks", expected - set(tensors)), ("has an unused", set(tensors) - expected)):
            if names:
                raise InputError(
                    f"The checkpoint's optimizer state {problem} {min(names)}, so the code that builds the model has "
                    "changed. Resume with the code that it was trained with, or use a new run.dir."
                )
        names_by_id = {id(parameter): name for name, parameter in self.parameters.items()}
        ordered = [names_by_id[id(each)] for group in self._inner.param_groups for each in group["params"]]
        state = {index: {key: tensors[f"{name}/{key}"].clone() for key in keys} for index, name in enumerate(ordered)}
        self._inner.load_state_dict({"state": state, "param_groups": self._inner.state_dict()["param_groups"]})


def _torch_optimizer(settings: OptimizerSettings, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    by_decay: dict[float, list[nn.Parameter]] = {}
    for parameter in parameters:
        spared = settings.decay == "matrices" and parameter.ndim < 2
        by_decay.setdefault(0.0 if spared else settings.weight_decay, []).append(parameter)
    groups = [{"params": members, "weight_decay": decay} for decay, members in by_decay.items()]
    if isinstance(settings, SgdSettings):
        default = 0.9 if settings.kind == "momentum" or settings.nesterov else 0.0
        momentum = default if settings.momentum is None else settings.momentum
        return torch.optim.SGD(groups, settings.lr, momentum, nesterov=settings.nesterov and momentum > 0)
    assert isinstance(settings, AdamSettings)
    kind = torch.optim.AdamW if settings.kind == "adamw" else torch.optim.Adam
    return kind(groups, settings.lr, settings.betas, settings.eps, fused=True)
