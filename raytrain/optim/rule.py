"""What built-in and users' optimizers share: parameter groups, and state that goes by the parameters' names."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from raytrain.config.optimizers import OptimizerSettings
from raytrain.errors import InputError
from raytrain.optim.gradients import Gradients
from raytrain.optim.kinds import ParamGroups


class UpdateRule:
    """Drives a torch optimizer, which a subclass builds as `inner`, and converts its state to tensors by name."""

    inner: torch.optim.Optimizer

    def __init__(self, settings: OptimizerSettings, parameters: Mapping[str, nn.Parameter]) -> None:
        self.settings = settings
        self.parameters = parameters

    def takes_sparse(self, parameter: Tensor) -> bool:
        """Returns whether this parameter's gradient may stay sparse."""
        raise NotImplementedError

    def prepare(self, gradients: Gradients) -> bool:
        """Gets ready for an update by these gradients, and returns whether `step_unless` can make it."""
        raise NotImplementedError

    def step(self, lr_factor: float) -> None:
        """Updates the parameters that have a gradient."""
        raise NotImplementedError

    def step_unless(self, skip: Tensor, lr_factor: Tensor, divisor: Tensor) -> None:
        """Divides the gradients and updates, or else skips, without waiting for the device."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        raise NotImplementedError

    def load_state_dict(self, state: dict[str, Any], skipped: Collection[str]) -> None:
        """Loads the state of all parameters but the `skipped` ones."""
        raise NotImplementedError

    def _ordered_names(self) -> list[str]:
        """Lists the parameters' names in the order in which torch's state dict numbers them."""
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        return [names[id(parameter)] for group in self.inner.param_groups for parameter in group["params"]]

    def _numbered(self, by_name: dict[str, Any]) -> dict[int, Any]:
        """Turns the saved state of each parameter into the "state" of torch's state dict."""
        indices = {name: index for index, name in enumerate(self._ordered_names())}
        refuse_keys("has an unused", by_name.keys() - indices)
        return {
            indices[name]: tree_map_only(Tensor, partial(_with_strides_of, self.parameters[name]), values)
            for name, values in by_name.items()
        }


def param_groups(settings: OptimizerSettings, parameters: Mapping[str, nn.Parameter]) -> ParamGroups:
    """Groups the parameters that have the same options."""
    members = defaultdict(list)
    for name, parameter in parameters.items():
        members[tuple(_options(settings, name, parameter).items())].append(parameter)
    return [dict(options, params=group) for options, group in members.items()] or [{"params": []}]


def refuse_keys(problem: str, keys: set[str]) -> None:
    if keys:
        raise InputError(
            f"The checkpoint's optimizer state {problem} {min(keys)}, so the code that builds the model has changed. "
            "Resume with the code that it was trained with, or use a new run.dir."
        )


def _options(settings: OptimizerSettings, name: str, parameter: Tensor) -> dict[str, Any]:
    """Returns only the options that the settings ask for, so that a user's optimizer keeps its own defaults."""
    lr = None
    decay = settings.weight_decay or None
    if group := next((group for group in settings.groups.values() if group.selects(name)), None):
        lr = (settings.lr if group.lr is None else group.lr) * group.lr_factor
        if group.weight_decay is not None:
            decay = group.weight_decay
    if settings.decay == "matrices" and parameter.ndim < 2:
        decay = 0.0
    return {key: value for key, value in (("lr", lr), ("weight_decay", decay)) if value is not None}


def _with_strides_of(parameter: Tensor, state: Tensor) -> Tensor:
    """Copies state into its parameter's memory format, since a fused kernel pairs numbers by their place in memory."""
    if state.shape != parameter.shape or not (state.layout is parameter.layout is torch.strided):
        return state.clone()
    return torch.empty_like(parameter, dtype=state.dtype, device="cpu").copy_(state)
