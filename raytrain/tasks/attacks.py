"""FGSM and PGD under L∞ and L2, on images from 0 to 1."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.attacks import AttackSettings
from raytrain.tasks.modes import evaluation_mode

# The divergence from the clean prediction has no gradient at the clean image, so TRADES starts just off it.
_NUDGE = 1e-3


@dataclass(frozen=True)
class Attack:
    """It leaves the model's modes, statistics and gradients as they were."""

    epsilon: float
    l2: bool
    steps: int
    step_size: float
    random_start: bool
    restarts: int

    @classmethod
    def of(cls, settings: AttackSettings) -> "Attack":
        run = settings.resolved()
        return cls(run["epsilon"], settings.is_l2, run["steps"], run["step_size"], run["random_start"], run["restarts"])

    def scaled(self, factor: float) -> "Attack":
        return replace(self, epsilon=self.epsilon * factor, step_size=self.step_size * factor)

    def against_labels(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """Raises the cross-entropy. Each restart tries again on the images that have withstood."""
        attacked, standing = images.clone(), torch.arange(len(images), device=images.device)
        with evaluation_mode(model):
            for restart in range(self.restarts):
                if restart:
                    with torch.no_grad():
                        standing = standing[model(attacked[standing]).argmax(1) == labels[standing]]
                    if not len(standing):
                        break
                clean, loss = images[standing], partial(F.cross_entropy, target=labels[standing], reduction="sum")
                attacked[standing] = self._ascend(model, clean, self._start(clean), loss)
        return attacked

    def against_prediction(self, model: nn.Module, images: Tensor) -> Tensor:
        """Raises the divergence from the model's own prediction on the clean images, for TRADES."""
        with evaluation_mode(model):
            with torch.no_grad():
                clean_logits = model(images)
            return self._ascend(model, images, _NUDGE * torch.randn_like(images), partial(divergence, clean_logits))

    def _ascend(self, model: nn.Module, images: Tensor, start: Tensor, loss: Callable[[Tensor], Tensor]) -> Tensor:
        # A single step starts outside the range of pixels if the draw does, as Wong et al.'s does on MNIST. Clipped
        # first, every black pixel would end at 0 or ε, and the model would learn that pattern instead of robustness.
        attacked = images + start if self.steps == 1 else self._project(images, start)
        for _ in range(self.steps):
            with torch.enable_grad():
                (gradient,) = torch.autograd.grad(loss(model(attacked.requires_grad_()).float()), attacked)
            direction = _unit(gradient) if self.l2 else gradient.sign()
            attacked = self._project(images, attacked.detach() + self.step_size * direction - images)
        return attacked

    def _start(self, images: Tensor) -> Tensor:
        """A change drawn uniformly from the ball, or none."""
        if not self.random_start:
            return torch.zeros_like(images)
        if not self.l2:
            return torch.empty_like(images).uniform_(-self.epsilon, self.epsilon)
        radius = self.epsilon * torch.rand(len(images), 1, 1, 1, device=images.device) ** (1 / images[0].numel())
        return _unit(torch.randn_like(images)) * radius

    def _project(self, images: Tensor, change: Tensor) -> Tensor:
        if self.l2:
            change = change * (self.epsilon / _length(change).clamp(min=1e-12)).clamp(max=1)
        return (images + (change if self.l2 else change.clamp(-self.epsilon, self.epsilon))).clamp(0, 1)


def divergence(clean_logits: Tensor, attacked_logits: Tensor) -> Tensor:
    """KL(clean ‖ attacked), summed over the rows."""
    clean, attacked = clean_logits.float().log_softmax(1), attacked_logits.float().log_softmax(1)
    return F.kl_div(attacked, clean, reduction="sum", log_target=True)


def _length(images: Tensor) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(images, dim=(1, 2, 3), keepdim=True)
    return length


def _unit(images: Tensor) -> Tensor:
    # Scaled first: a confident model's gradient is so small that its square would underflow.
    images = images / images.abs().amax((1, 2, 3), keepdim=True).clamp(min=torch.finfo(images.dtype).tiny)
    return images / _length(images).clamp(min=1e-12)
