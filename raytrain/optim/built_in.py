"""Drives the built-in optimizers, with fused kernels wherever those give the right result."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.config.importing import instantiate
from raytrain.config.optimizers import OptimizerSettings
from raytrain.config.section import SettingError
from raytrain.optim.gradients import Gradients, real_values
from raytrain.optim.rule import UpdateRule, param_groups, refuse_keys


class BuiltInRule(UpdateRule):
    """Fuses an update if all of its gradients allow that, and otherwise leaves it to torch's default code.

    A fused update also divides the gradients, and can be skipped by the device. All ranks see the same gradients,
    so they choose alike, and so does a resumed run.
    """

    def __init__(
        self, settings: OptimizerSettings, parameters: Mapping[str, nn.Parameter], outer_weights: Collection[str]
    ) -> None:
        super().__init__(settings, parameters)
        for name, parameter in parameters.items():
            if parameter.requires_grad and parameter.layout is not torch.strided:
                raise SettingError(
                    "kind", f"is {settings.kind}, which cannot train the sparse tensor {name}. Use torch.optim:SGD."
                )
        self._hidden = {
            name
            for name, parameter in parameters.items()
            if parameter.ndim > 1 and not parameter.is_complex() and name not in outer_weights
        }
        self.inner = self._build(parameters)
        self._base_lrs = [group["lr"] for group in self.inner.param_groups]
        self._is_sgd = isinstance(self.inner, torch.optim.SGD)
        self._is_fused = True
        self._fused_dtypes = self._dtypes_of_kernel()
        self._sparse_ids = {
            id(parameter)
            for group in self.inner.param_groups
            for parameter in group["params"]
            if self._is_sgd and not group["momentum"] and not group["weight_decay"]
        }

    def takes_sparse(self, parameter: Tensor) -> bool:
        """Only bare SGD leaves the rows without a gradient alone. Momentum and weight decay move them too."""
        return id(parameter) in self._sparse_ids

    def prepare(self, gradients: Gradients) -> bool:
        fused = gradients.regular and gradients.dtypes <= self._fused_dtypes
        if fused != self._is_fused:
            self._is_fused = fused
            for group in self.inner.param_groups:
                group.update(fused=fused or None, capturable=False)
            for parameter, state in self.inner.state.items():
                if "step" in state:  # A kernel reads the count on the device, and the default code on the host.
                    state["step"] = state["step"].to(parameter.device if fused else "cpu", torch.float32)
        return fused

    def step(self, lr_factor: float) -> None:
        self._step([lr * lr_factor for lr in self._base_lrs], grad_scale=None, found_inf=None)

    def step_unless(self, skip: Tensor, lr_factor: Tensor, divisor: Tensor) -> None:
        dtype = torch.float32 if lr_factor.is_cuda else lr_factor.dtype  # A GPU's kernels take no other.
        rates = {lr: (lr * lr_factor).to(dtype) for lr in set(self._base_lrs)}
        for group in self.inner.param_groups:  # torch asks for this in a capture, and warns of it outside one.
            group["capturable"] = lr_factor.is_cuda and torch.cuda.is_current_stream_capturing()
        self._step([rates[lr] for lr in self._base_lrs], grad_scale=divisor, found_inf=skip.float())

    def state_dict(self) -> dict[str, Any]:
        """Stores complex state as its two parts, since safetensors lacks most complex types."""
        tensors = {
            f"{name}/{key}": real_values(tensor)
            for name, parameter in self.parameters.items()
            for key, tensor in self.inner.state.get(parameter, {}).items()
        }
        return {"tensors": tensors}

    def load_state_dict(self, state: dict[str, Any], skipped: Collection[str]) -> None:
        tensors = state["tensors"]
        expected = self._expected_keys(tensors)
        refuse_keys("lacks", expected - set(tensors))
        refuse_keys("has an unused", set(tensors) - expected)
        by_name: dict[str, Any] = defaultdict(dict)
        for key, tensor in tensors.items():
            name, _, entry = key.rpartition("/")
            if name not in skipped:
                has_parts = self.parameters[name].is_complex() and entry != "step"
                by_name[name][entry] = torch.complex(*tensor.unbind(-1)) if has_parts else tensor
        self.inner.load_state_dict({**self.inner.state_dict(), "state": self._numbered(by_name)})

    def keeps(self, keys: set[str]) -> bool:
        """Returns whether these keys are the state that this optimizer would have for their parameters."""
        return keys == self._expected_keys(keys or [f"{name}/" for name in self.parameters])

    def _step(self, rates: list[Any], grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
        for group, lr in zip(self.inner.param_groups, rates, strict=True):
            group["lr"] = lr
        if self._is_sgd and self._is_fused and self.inner.defaults["momentum"]:
            self._create_momentum()
        vars(self.inner).update(grad_scale=grad_scale, found_inf=found_inf)  # This is how GradScaler drives it.
        self.inner.step()

    def _create_momentum(self) -> None:
        """Fused SGD can only create the momentum of all parameters at once, and leaves it unset if it then skips."""
        state = self.inner.state
        if len(state) < len(self.parameters):
            for parameter in self.parameters.values():
                if parameter.grad is not None and parameter not in state:
                    state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    def _dtypes_of_kernel(self) -> set[torch.dtype]:
        """Leaves out float64, which the kernels would divide by a number that is rounded to fp32."""
        if self._is_sgd and any(parameter.is_cpu for parameter in self.parameters.values()):
            return {torch.float32}  # This kernel does not move narrower parameters (pytorch#191763).
        return {torch.float32, torch.bfloat16, torch.float16}

    def _expected_keys(self, keys: Iterable[str]) -> set[str]:
        """Finds all the keys of the parameters that these keys name, by stepping an optimizer on tiny ones.

        Other parameters have never had a gradient, and so have no state.
        """
        names = {key.rpartition("/")[0] for key in keys} & self.parameters.keys()
        dummies = {name: nn.Parameter(torch.zeros([1] * self.parameters[name].ndim)) for name in names}
        for dummy in dummies.values():
            dummy.grad = torch.ones_like(dummy)
        probe = self._build(dummies)
        probe.step()
        return {f"{name}/{key}" for name, dummy in dummies.items() for key in probe.state[dummy]}

    def _build(self, parameters: Mapping[str, nn.Parameter]) -> torch.optim.Optimizer:
        hidden = {id(parameter) for name, parameter in parameters.items() if name in self._hidden}
        offered = {"is_hidden": lambda parameter: id(parameter) in hidden}
        groups = param_groups(self.settings, parameters)
        built: torch.optim.Optimizer = instantiate(self.settings, groups, optional=offered)
        return built
