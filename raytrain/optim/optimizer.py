"""One phase's optimizer, with its parameter groups, schedule and gradient clipping."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from raytrain.config.importing import call, implementation, instantiate, resolve
from raytrain.config.optimizers import OptimizerSettings
from raytrain.config.section import Custom, SettingError
from raytrain.errors import InputError
from raytrain.nested import pack, unpack
from raytrain.optim.kinds import ParamGroups
from raytrain.optim.schedules import Schedule, Span

Parameters = dict[str, nn.Parameter]

_FUSED = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


class Optimizer:
    """Wraps a torch optimizer: it clips, sets the learning rate, and skips an update whose gradient is not finite.

    Its state is saved under the parameters' names, so that it still loads after the groups have changed.
    """

    def __init__(
        self, settings: OptimizerSettings, parameters: Parameters, span: Span, outer_weights: Collection[str] = ()
    ) -> None:
        """`outer_weights` names the matrices of the embeddings and of the output layer, which Muon leaves to AdamW."""
        self.settings = settings
        self.parameters = parameters
        self.owned = set(parameters)
        """The names of the parameters that this rank updates and keeps state for. Sharding narrows it."""
        self._outer_weights = outer_weights
        try:
            self.schedule: Schedule[Any] = resolve(settings.schedule.target)(settings.schedule, span, settings.lr)
        except SettingError as error:
            raise SettingError(f"schedule.{error.key}", error.problem) from None
        self._inner = self._build(parameters)
        self._base_lrs = [group.get("lr", settings.lr) for group in self._inner.param_groups]

    def step(self, lr_factor: float, divisor: Tensor) -> Tensor:
        """Updates the parameters by their gradients over `divisor`, and returns the norm of that before clipping.

        Nothing changes if the norm is not finite. `lr_factor` multiplies the learning rate of every group.
        """
        gradients = [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]
        norm = nn.utils.get_total_norm(gradients).to(divisor.device) / divisor
        for group, lr in zip(self._inner.param_groups, self._base_lrs, strict=True):
            group["lr"] = lr * lr_factor
        limit = self.settings.clip
        clips_each_tensor = limit and self.settings.clip_kind != "norm"
        if limit and not clips_each_tensor:
            divisor = divisor * ((norm + 1e-6) / limit).clamp(min=1)
        with _gradients_hidden([parameter for name, parameter in self.parameters.items() if name not in self.owned]):
            if type(self._inner) in _FUSED and not isinstance(self.settings, Custom) and not clips_each_tensor:
                _fused_step(self._inner, divisor, norm.isfinite())
            elif gradients and norm.isfinite():
                torch._foreach_div_(gradients, divisor)
                if limit and clips_each_tensor:
                    _clip_each(self.parameters.values(), self.settings.clip_kind, limit)
                self._inner.step()
        return norm

    def state_dict(self) -> dict[str, Any]:
        """Names each tensor PARAMETER/KEY. A user's optimizer may also keep numbers and lists, so it adds a layout."""
        inner = self._inner.state_dict()
        names = self._ordered_names()
        by_name = {names[index]: state for index, state in inner.pop("state").items()}
        if not isinstance(self.settings, Custom):
            _, tensors = pack(by_name, "The optimizer")
            return {"tensors": tensors}
        groups = [_group_state(group) for group in inner.pop("param_groups")]
        layout, tensors = pack({**by_name, "@groups": groups, "@rest": inner}, f"The state of {self.settings.kind}")
        return {"tensors": tensors, "values": layout}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Loads the state from after at least one update. The caller adds `settings_changed` if that is so."""
        changed = state.get("settings_changed", False)
        saved = unpack(state["values"], state["tensors"]) if "values" in state else self._unflatten(state["tensors"])
        groups = self._inner.state_dict()["param_groups"]
        for group, group_state in zip(groups, saved.pop("@groups", ()), strict=False):
            if not changed:
                group.update(group_state)
        rest = saved.pop("@rest", {})
        indices = {name: index for index, name in enumerate(self._ordered_names())}
        _refuse_keys("has an unused", saved.keys() - indices)
        by_index = {
            indices[name]: tree_map_only(Tensor, partial(_with_strides_of, self.parameters[name]), values)
            for name, values in saved.items()
            if name in self.owned
        }
        self._inner.load_state_dict({**rest, "state": by_index, "param_groups": groups})

    def can_load(self, saved_by: OptimizerSettings, keys: set[str]) -> bool:
        """Returns whether an optimizer with other settings, whose tensors have these keys, kept the same state."""
        if isinstance(self.settings, Custom) or isinstance(saved_by, Custom):
            return saved_by.kind == self.settings.kind
        expected = self._expected_keys()
        return keys <= expected and _last_parts(keys) == _last_parts(expected)

    def _expected_keys(self) -> set[str]:
        """Finds the keys that a built-in optimizer has after an update, by stepping one on tiny parameters."""
        dummies = {name: nn.Parameter(torch.zeros([2] * real.ndim)) for name, real in self.parameters.items()}
        for dummy in dummies.values():
            dummy.grad = torch.ones_like(dummy)
        probe = self._build(dummies)
        probe.step()
        return {f"{name}/{key}" for name, dummy in dummies.items() for key in probe.state[dummy]}

    def _unflatten(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        """Groups a built-in optimizer's tensors by parameter, and checks that none is missing or left over."""
        by_name: dict[str, Any] = defaultdict(dict)
        for key, tensor in tensors.items():
            name, _, entry = key.rpartition("/")
            by_name[name][entry] = tensor
        # A parameter that has never had a gradient has no state.
        expected = {key for key in self._expected_keys() if key.rpartition("/")[0] in by_name}
        _refuse_keys("lacks", expected - set(tensors))
        _refuse_keys("has an unused", set(tensors) - expected)
        return by_name

    def _ordered_names(self) -> list[str]:
        """Lists the parameters' names in the order in which torch's state dict numbers them."""
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        return [names[id(parameter)] for group in self._inner.param_groups for parameter in group["params"]]

    def _build(self, parameters: Parameters) -> torch.optim.Optimizer:
        settings = self.settings
        groups = _param_groups(settings, parameters)
        if isinstance(settings, Custom):
            # Some optimizers take no groups, so a single group without options is passed as a plain list.
            is_plain = len(groups) == 1 and len(groups[0]) == 1
            given = groups[0]["params"] if is_plain else groups
            built = call(implementation(settings), settings.kind, (given,), {"lr": settings.lr, **settings.arguments()})
        else:
            inner = {id(weight) for name, weight in parameters.items() if name not in self._outer_weights}
            offered = {"is_hidden": lambda weight: weight.ndim > 1 and id(weight) in inner}
            built = instantiate(settings, groups, optional=offered)
        if not isinstance(built, torch.optim.Optimizer):
            raise SettingError("kind", f"must make a torch.optim.Optimizer, not a {type(built).__name__}.")
        return built


def _fused_step(optimizer: torch.optim.Optimizer, divisor: Tensor, finite: Tensor) -> None:
    """Divides the gradients and updates, or else skips, in one kernel. This is how GradScaler drives it."""
    for group in optimizer.param_groups:
        if not group.get("momentum"):
            continue
        # SGD's own first step would leave the momentum as uninitialised memory if that step were skipped.
        for parameter in group["params"]:
            if parameter.grad is not None and not optimizer.state[parameter]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    vars(optimizer).update(grad_scale=divisor, found_inf=(~finite).float())
    optimizer.step()


def _clip_each(parameters: Iterable[Tensor], kind: str, limit: float) -> None:
    clip = nn.utils.clip_grad_value_ if kind == "value" else nn.utils.clip_grad_norm_
    for parameter in parameters:
        if parameter.grad is not None:
            clip(parameter, limit)


def _param_groups(settings: OptimizerSettings, parameters: Parameters) -> ParamGroups:
    """Groups the parameters that have the same options."""
    members = defaultdict(list)
    for name, parameter in parameters.items():
        members[tuple(_options(settings, name, parameter).items())].append(parameter)
    return [dict(options, params=group) for options, group in members.items()] or [{"params": []}]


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


@contextlib.contextmanager
def _gradients_hidden(parameters: list[nn.Parameter]) -> Iterator[None]:
    """Takes the gradients away for the block, so that an optimizer passes over these and makes no state for them."""
    gradients = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    yield
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient


def _with_strides_of(parameter: Tensor, state: Tensor) -> Tensor:
    """Copies state into its parameter's memory format, since a fused kernel pairs numbers by their place in memory."""
    if state.shape != parameter.shape:
        return state.clone()
    return torch.empty_like(parameter, dtype=state.dtype, device="cpu").copy_(state)


def _group_state(group: dict[str, Any]) -> dict[str, Any]:
    """Picks the numbers that an optimizer may count or adapt in a group. The rate and the decay follow the config."""
    return {
        key: value
        for key, value in group.items()
        if key not in ("params", "lr", "weight_decay") and isinstance(value, int | float | Tensor)
    }


def _last_parts(keys: Iterable[str]) -> set[str]:
    return {key.rpartition("/")[2] for key in keys}


def _refuse_keys(problem: str, keys: set[str]) -> None:
    if keys:
        raise InputError(
            f"The checkpoint's optimizer state {problem} {min(keys)}, so the code that builds the model has changed. "
            "Resume with the code that it was trained with, or use a new run.dir."
        )
