"""RMSprop with an update that the device can skip. torch has no fused kernel for it."""

from typing import Any

import torch
from torch import Tensor

from raytrain.optim.gradients import unscale


class Rmsprop(torch.optim.RMSprop):
    """Makes torch's update, on torch's state. Driven as a fused optimizer is, it takes its rate as a tensor."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        if getattr(self, "found_inf", None) is None:
            return super().step()
        for group in self.param_groups:
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                self._update(parameters, group)
        return None

    def _update(self, parameters: list[Any], group: dict[str, Any]) -> None:
        gradients = [parameter.grad for parameter in parameters]
        keep: Any = unscale(gradients, self)  # With 0, every line below changes nothing.
        states = [self._state_of(parameter, group) for parameter in parameters]
        torch._foreach_add_([state["step"] for state in states], [keep] * len(states))
        if group["weight_decay"]:
            gradients = list(torch._foreach_add(gradients, parameters, alpha=group["weight_decay"]))
        gradients = list(torch._foreach_mul(gradients, keep))
        squares = [state["square_avg"] for state in states]
        torch._foreach_mul_(squares, 1 - keep + keep * group["alpha"])
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - group["alpha"])
        divisors = torch._foreach_sqrt(squares)
        torch._foreach_add_(divisors, group["eps"])
        torch._foreach_div_(gradients, divisors)
        if group["momentum"]:
            momenta = [state["momentum_buffer"] for state in states]
            torch._foreach_mul_(momenta, 1 - keep + keep * group["momentum"])
            torch._foreach_add_(momenta, gradients)
            gradients = momenta
        torch._foreach_sub_(parameters, torch._foreach_mul(gradients, (group["lr"] * keep).float()))

    def _state_of(self, parameter: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        state: dict[str, Tensor] = self.state[parameter]
        if not state:
            state.update(step=parameter.new_zeros((), dtype=torch.float32), square_avg=torch.zeros_like(parameter))
            if group["momentum"]:
                state["momentum_buffer"] = torch.zeros_like(parameter)
        state["step"] = state["step"].to(parameter.device)  # A checkpoint's is loaded on the host.
        return state
