"""Runs an attack that a `module:name` names: a function, or a class as torchattacks and AutoAttack write them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.config.attacks import CustomAttackSettings
from raytrain.config.importing import accepted_arguments, check_arguments, implementation
from raytrain.errors import InputError
from raytrain.tasks.attacks import Attack, l2_norm
from raytrain.user_code.importer import user_code_errors

_ROUNDING = 1e-4


@dataclass(frozen=True)
class CustomAttack(Attack):
    """Gives the attack ε, the norm and a seed under the names that it takes, and checks what it returns."""

    settings: CustomAttackSettings | None = None

    def _attempt(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        assert self.settings
        if not self.epsilon:
            return images.clone()
        with torch.no_grad():
            classes = model(images[:1]).shape[1]
        offered = {
            **dict.fromkeys(("epsilon", "eps"), float(self.epsilon)),
            "norm": "L2" if self.l2 else "Linf",
            "device": images.device,
            "seed": int(torch.randint(1 << 31, ())),  # Left to itself, AutoAttack would take the time.
            "n_classes": classes,
        }
        target = implementation(self.settings)
        accepted = accepted_arguments(target, offered)
        arguments = accepted | self.settings.arguments()
        inputs = images.contiguous().clone(), labels
        with _weights_spared(model), torch.enable_grad(), user_code_errors(self.settings.kind):
            if isinstance(target, type):
                attack = target(model, **arguments)
                attacked = getattr(attack, "run_standard_evaluation", attack)(*inputs)
            else:
                attacked = target(model, *inputs, **arguments)
        return self._within_bounds(attacked, images, knows_epsilon=not accepted.keys().isdisjoint({"epsilon", "eps"}))

    def _within_bounds(self, result: Any, images: Tensor, knows_epsilon: bool) -> Tensor:
        """An attack that seeks the smallest change takes no ε, and has failed on an image where that is above ε."""
        assert self.settings
        attacked = result[0] if isinstance(result, tuple) else result
        if not isinstance(attacked, Tensor) or attacked.shape != images.shape:
            raise InputError(f"{self.settings.kind} must return the attacked images, in a tensor like those it gets.")
        attacked = attacked.detach().to(images).clamp(0, 1)
        delta = attacked - images
        distances = l2_norm(delta) if self.l2 else delta.abs().amax((1, 2, 3), keepdim=True)
        is_within = distances <= self.epsilon * (1 + _ROUNDING) + 1e-6
        if knows_epsilon and (distances > self.epsilon).logical_and(~is_within).any():
            raise InputError(
                f"{self.settings.kind} changes an image by {float(distances.max()):.4g} in the norm "
                f"{'l2' if self.l2 else 'linf'}, and epsilon is {float(self.epsilon):.4g}. Set `norm` to its own."
            )
        return attacked.where(is_within, images)


def require_callable(settings: CustomAttackSettings) -> None:
    """Imports the attack, and refuses `args` that it does not take."""
    target = implementation(settings)
    offered = dict.fromkeys(("epsilon", "eps", "norm", "device", "seed", "n_classes"))
    leading = (None,) if isinstance(target, type) else (None, None, None)
    check_arguments(target, settings.kind, leading, accepted_arguments(target, offered) | settings.args)


@contextlib.contextmanager
def _weights_spared(model: nn.Module) -> Iterator[None]:
    """An attack that calls `backward` would otherwise add to the gradients of training."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)
