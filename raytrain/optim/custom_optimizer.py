"""Drives a user's optimizer as a plain script would, and saves all that its state dict holds."""

import inspect
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from raytrain.config.importing import call, implementation
from raytrain.config.optimizers import OptimizerSettings
from raytrain.config.section import Custom, SettingError
from raytrain.errors import InputError
from raytrain.nested import pack, unpack
from raytrain.optim.gradients import Gradients
from raytrain.optim.rule import UpdateRule, param_groups, refuse_keys

_NEEDS_CLOSURE = (
    "is {kind}, whose step needs a closure to compute the loss again, and raytrain computes it once for each update. "
    "Choose an optimizer whose step() works without one."
)


class CustomRule(UpdateRule):
    """Gives a user's optimizer the parameters that train, and a frozen one only once it has a gradient.

    An optimizer may make state for all that it is given, or refuse some shapes, or expect a gradient on each.
    """

    def __init__(self, settings: OptimizerSettings, parameters: Mapping[str, nn.Parameter]) -> None:
        super().__init__(settings, parameters)
        self._given = [name for name, parameter in parameters.items() if parameter.requires_grad] or list(parameters)
        self._thawed: list[str] = []
        """Those of the given parameters that came later, in the order in which they did."""
        self._withheld: dict[str, nn.Parameter] = {}
        self._base_lrs: list[Any] = []
        self._has_stepped = False
        self._build()

    def takes_sparse(self, parameter: Tensor) -> bool:
        return True

    def prepare(self, gradients: Gradients) -> bool:
        if thawed := [name for name, parameter in self._withheld.items() if parameter.grad is not None]:
            state = self.state_dict()
            self._admit(thawed)
            self.load_state_dict(state, ())
        return False

    def step(self, lr_factor: float) -> None:
        """An optimizer may have no rate, or adapt its own. The schedule then scales the adapted rate."""
        rates = []
        for group, lr in zip(self.inner.param_groups, self._base_lrs, strict=True):
            if lr is not None:
                group["lr"] = group.get("adapted_lr", lr) * lr_factor
            rates.append(group["lr"])
        if self._has_stepped:
            self.inner.step()
        else:
            self._take_first_step()
        for group, rate in zip(self.inner.param_groups, rates, strict=True):
            if group["lr"] is not rate and lr_factor:
                group["adapted_lr"] = group["lr"] / lr_factor

    def state_dict(self) -> dict[str, Any]:
        rest = dict(self.inner.state_dict())
        names = dict(enumerate(self._ordered_names()))
        state = rest.pop("state")
        saved = {names[key]: values for key, values in state.items() if key in names}
        saved["@groups"] = [_group_state(group) for group in rest.pop("param_groups")]
        saved["@rest"] = rest
        if shared := {key: values for key, values in state.items() if key not in names}:
            saved["@shared"] = shared
        if self._thawed:
            saved["@thawed"] = self._thawed
        layout, tensors = pack(saved, f"The state of {self.settings.kind}")
        return {"tensors": tensors, "values": layout}

    def load_state_dict(self, state: dict[str, Any], skipped: Collection[str]) -> None:
        saved = unpack(state["values"], state["tensors"])
        saved_groups = saved.pop("@groups")
        rest = saved.pop("@rest")
        shared = saved.pop("@shared", {})
        names = dict.fromkeys([*saved.pop("@thawed", ()), *saved])
        refuse_keys("has an unused", names.keys() - self.parameters)
        if thawed := [name for name in names if name in self._withheld]:
            self._admit(thawed)
        fresh = self.inner.state_dict()
        if not state.get("settings_changed"):
            for group, saved_group in zip(fresh["param_groups"], saved_groups, strict=False):
                group.update(saved_group)
        numbered = self._numbered(saved)
        # An optimizer that makes its state when it is built keeps that for the parameters which had none.
        self.inner.load_state_dict({**fresh, **rest, "state": {**fresh["state"], **shared, **numbered}})
        for index, name in enumerate(self._ordered_names()):
            parameter = self.parameters[name]
            if index in numbered and parameter in self.inner.state:
                self.inner.state[parameter] = _uncast(self.inner.state[parameter], numbered[index], parameter.dtype)

    def _admit(self, names: Iterable[str]) -> None:
        """Builds the optimizer again with these parameters too. They come last, so that every group keeps its place."""
        self._thawed += names
        self._build()

    def _build(self) -> None:
        settings = self.settings
        assert isinstance(settings, Custom)
        given = {name: self.parameters[name] for name in (*self._given, *self._thawed)}
        self._withheld = {name: parameter for name, parameter in self.parameters.items() if name not in given}
        groups = param_groups(settings, given)
        # Some optimizers take no groups, so a single group without options is passed as a plain list.
        is_plain = len(groups) == 1 and len(groups[0]) == 1
        first_argument = groups[0]["params"] if is_plain else groups
        arguments = {"lr": settings.lr, **settings.arguments()}
        self.inner = call(implementation(settings), settings.kind, (first_argument,), arguments)
        _check(self.inner, settings.kind, given.values())
        self._base_lrs = [group.setdefault("lr", settings.lr) for group in self.inner.param_groups]

    def _take_first_step(self) -> None:
        """Recognizes an optimizer such as SAM, whose signature does not show that it needs a closure."""
        gradients = [(parameter, parameter.grad) for parameter in self.parameters.values()]
        try:
            self.inner.step()
        except Exception:
            if _steps_with_closure(self.inner, gradients):
                raise InputError(f"optimizer.kind {_NEEDS_CLOSURE.format(kind=self.settings.kind)}") from None
            raise
        self._has_stepped = True


def _check(built: Any, kind: str, given: Iterable[Tensor]) -> None:
    """Refuses what cannot be stepped or saved."""
    if not isinstance(built, torch.optim.Optimizer):
        raise SettingError("kind", f"must make a torch.optim.Optimizer, not a {type(built).__name__}.")
    closure = inspect.signature(built.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise SettingError("kind", _NEEDS_CLOSURE.format(kind=kind))
    held = {id(parameter) for group in built.param_groups for parameter in group["params"]}
    if held - set(map(id, given)):
        raise SettingError(
            "kind",
            f"is {kind}, whose param_groups hold tensors that it was not given, and which no checkpoint would store. "
            "Keep them in its state, or make them parameters of the model.",
        )


def _steps_with_closure(optimizer: torch.optim.Optimizer, gradients: list[tuple[Any, Tensor | None]]) -> bool:
    """Returns whether a step uses a closure and then succeeds. It spoils the weights, so the run must end after it."""
    losses = []

    def closure() -> Any:
        for parameter, gradient in gradients:
            parameter.grad = gradient
        losses.append(torch.ones((), requires_grad=True))
        return losses[-1]

    try:
        optimizer.step(closure)
    except Exception:
        return False
    return bool(losses)


def _group_state(group: dict[str, Any]) -> dict[str, Any]:
    """Picks the numbers that an optimizer may count or adapt in a group. The rate and the decay follow the config."""
    return {
        key: value
        for key, value in group.items()
        if key not in ("params", "lr", "weight_decay")
        and all(isinstance(leaf, int | float | Tensor) for leaf in tree_leaves(value))
    }


def _uncast(loaded: Any, saved: Any, dtype: torch.dtype) -> Any:
    """Undoes what torch's loader does to state: it casts tensors to the parameter's `dtype`, and garbles strings."""
    if isinstance(saved, Tensor) and isinstance(loaded, Tensor):
        return saved.to(loaded.device) if saved.dtype != dtype and saved.shape == loaded.shape else loaded
    if isinstance(saved, dict) and isinstance(loaded, dict):
        loaded.update({key: _uncast(loaded[key], saved[key], dtype) for key in saved.keys() & loaded.keys()})
    elif type(saved) in (list, tuple) and type(loaded) is type(saved) and len(loaded) == len(saved):
        return type(saved)(_uncast(*pair, dtype) for pair in zip(loaded, saved, strict=True))
    return saved if isinstance(saved, str) else loaded
