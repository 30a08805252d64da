"""One phase's optimizer, with its groups, schedule and clipping. Its state is saved under the parameters' names."""

import contextlib
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from raytrain.config.importing import call, construct, implementation, resolve
from raytrain.config.optimizers import OptimizerSettings
from raytrain.config.section import Custom, SettingError
from raytrain.errors import InputError
from raytrain.nested import pack, unpack
from raytrain.optim.kinds import FUSED, Groups, fused_step
from raytrain.optim.schedules import Schedule, Span

Parameters = dict[str, nn.Parameter]


class Optimizer:
    def __init__(
        self, settings: OptimizerSettings, parameters: Parameters, span: Span, edges: Collection[str] = ()
    ) -> None:
        """`edges` names the matrices of the embeddings and the output."""
        self.settings, self.parameters, self._edges = settings, parameters, edges
        self.own = set(parameters)
        """Those that this worker updates, and keeps the state of."""
        try:
            self.schedule: Schedule[Any] = resolve(settings.schedule.target)(settings.schedule, span, settings.lr)
        except SettingError as error:
            raise SettingError(f"schedule.{error.key}", error.problem) from None
        self._inner = self._build(parameters)
        self._rates = [group.get("lr", settings.lr) for group in self._inner.param_groups]

    def step(self, factor: float, divisor: Tensor) -> Tensor:
        """Updates by the gradients over `divisor`, if their norm is finite, and returns that norm.

        `factor` multiplies the rate of every group.
        """
        gradients = [each.grad for each in self.parameters.values() if each.grad is not None]
        norm = nn.utils.get_total_norm(gradients).to(divisor.device) / divisor
        for group, rate in zip(self._inner.param_groups, self._rates, strict=True):
            group["lr"] = rate * factor
        limit, by_norm = self.settings.clip, self.settings.clip_kind == "norm"
        if limit and by_norm:
            divisor = divisor * ((norm + 1e-6) / limit).clamp(min=1)
        with _hidden([each for name, each in self.parameters.items() if name not in self.own]):
            if type(self._inner) in FUSED and not isinstance(self.settings, Custom) and (by_norm or not limit):
                fused_step(self._inner, divisor, norm.isfinite())
            elif gradients and norm.isfinite():
                torch._foreach_div_(gradients, divisor)
                if limit and not by_norm:
                    self._clip_each(limit)
                self._inner.step()
        return norm

    def state(self) -> tuple[str | None, dict[str, Tensor]]:
        """A user's optimizer may keep numbers and lists too, so its tensors come with a layout."""
        whole, names = self._inner.state_dict(), self._ordered_names()
        by_name = {names[index]: state for index, state in whole["state"].items()}
        if not isinstance(self.settings, Custom):
            return None, pack(by_name, "The optimizer")[1]
        groups = [
            {key: value for key, value in group.items() if _is_kept(key, value)} for group in whole["param_groups"]
        ]
        rest = {key: value for key, value in whole.items() if key not in ("state", "param_groups")}
        return pack({**by_name, "@groups": groups, "@rest": rest}, f"The state of {self.settings.kind}")

    def state_keys(self) -> set[str]:
        """What a built-in optimizer keeps once every parameter has had an update, found by stepping one on spares."""
        spares = {name: nn.Parameter(torch.zeros([2] * each.ndim)) for name, each in self.parameters.items()}
        for spare in spares.values():
            spare.grad = torch.ones_like(spare)
        (probe := self._build(spares)).step()
        return set(pack({name: probe.state[spare] for name, spare in spares.items()}, "The optimizer")[1])

    def load(self, layout: str | None, tensors: dict[str, Tensor], changed: bool = False) -> None:
        """Takes the state after at least one update. `changed` says that it was saved under other settings."""
        may_lack = changed or bool(self.settings.freezes())  # A parameter that has been frozen has no state.
        saved = self._flat_state(tensors, may_lack) if layout is None else unpack(layout, tensors)
        groups = self._inner.state_dict()["param_groups"]
        for group, kept in zip(groups, saved.pop("@groups", ()), strict=False):
            group.update({} if changed else kept)
        rest, indices = saved.pop("@rest", {}), {name: index for index, name in enumerate(self._ordered_names())}
        if unused := saved.keys() - indices.keys():
            raise _changed_code(f"has an unused {min(unused)}")
        state = {
            indices[name]: tree_map_only(Tensor, partial(_laid_out_as, self.parameters[name]), values)
            for name, values in saved.items()
            if name in self.own
        }
        self._inner.load_state_dict({**rest, "state": state, "param_groups": groups})

    def _flat_state(self, tensors: dict[str, Tensor], may_lack: bool) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for key, value in tensors.items():
            state.setdefault(key.rpartition("/")[0], {})[key.rpartition("/")[2]] = value
        expected = {key for key in self.state_keys() if key.rpartition("/")[0] in state or not may_lack}
        for problem, keys in (("lacks", expected - set(tensors)), ("has an unused", set(tensors) - expected)):
            if keys:
                raise _changed_code(f"{problem} {min(keys)}")
        return state

    def _clip_each(self, limit: float) -> None:
        clip = nn.utils.clip_grad_value_ if self.settings.clip_kind == "value" else nn.utils.clip_grad_norm_
        for parameter in self.parameters.values():
            if parameter.grad is not None:
                clip(parameter, limit)

    def _ordered_names(self) -> list[str]:
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        return [names[id(each)] for group in self._inner.param_groups for each in group["params"]]

    def _build(self, parameters: Parameters) -> torch.optim.Optimizer:
        settings, groups = self.settings, _groups(self.settings, parameters)
        if not isinstance(settings, Custom):
            hidden = {id(each) for name, each in parameters.items() if each.ndim > 1 and name not in self._edges}
            built = construct(settings, groups, offered={"hidden": lambda parameter: id(parameter) in hidden})
        else:
            plain = len(groups) == 1 and len(groups[0]) == 1
            given = groups[0]["params"] if plain else groups
            built = call(implementation(settings), settings.kind, (given,), {"lr": settings.lr, **settings.arguments()})
        if not isinstance(built, torch.optim.Optimizer):
            raise SettingError("kind", f"must make a torch.optim.Optimizer, not a {type(built).__name__}.")
        return built


def _groups(settings: OptimizerSettings, parameters: Parameters) -> Groups:
    """A group names only what the settings ask for, so that a user's optimizer keeps its own defaults."""
    members: dict[tuple[float | None, float | None], list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        rate, decay = None, settings.weight_decay or None
        if group := next((each for each in settings.groups.values() if each.takes(name)), None):
            rate = (settings.lr if group.lr is None else group.lr) * group.lr_factor
            decay = decay if group.weight_decay is None else group.weight_decay
        if settings.decay == "matrices" and parameter.ndim < 2:
            decay = 0.0
        members.setdefault((rate, decay), []).append(parameter)
    groups = [{"params": group, "lr": rate, "weight_decay": decay} for (rate, decay), group in members.items()]
    return [{key: value for key, value in group.items() if value is not None} for group in groups] or [{"params": []}]


@contextlib.contextmanager
def _hidden(parameters: list[nn.Parameter]) -> Iterator[None]:
    """An optimizer passes over a parameter without a gradient, and makes no state for it."""
    gradients = [each.grad for each in parameters]
    for parameter in parameters:
        parameter.grad = None
    yield
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient


def _laid_out_as(parameter: Tensor, state: Tensor) -> Tensor:
    """A fused kernel pairs numbers by their place in memory, and a parameter may be channels-last."""
    same_shape = state.shape == parameter.shape
    return torch.empty_like(parameter, dtype=state.dtype, device="cpu").copy_(state) if same_shape else state.clone()


def _is_kept(key: str, value: Any) -> bool:
    """Some optimizers count or adapt in their groups. The rate and the decay follow the config."""
    return key not in ("params", "lr", "weight_decay") and isinstance(value, int | float | Tensor)


def _changed_code(problem: str) -> InputError:
    return InputError(
        f"The checkpoint's optimizer state {problem}, so the code that builds the model has changed. "
        "Resume with the code that it was trained with, or use a new run.dir."
    )
