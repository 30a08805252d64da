"""FGSM and PGD under L∞ and L2, on images from 0 to 1."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.attacks import AttackSettings
from raytrain.tasks.task import evaluation_mode

# The divergence from the clean prediction has no gradient at the clean image, so TRADES starts just off it.
_TRADES_START_STD = 1e-3


@dataclass(frozen=True)
class Attack:
    """Finds adversarial images by projected gradient ascent. FGSM is the case of one step.

    It leaves the model's modes, running statistics and gradients as they were.
    """

    epsilon: float
    l2: bool
    steps: int
    step_size: float
    random_start: bool
    restarts: int

    @classmethod
    def of(cls, settings: AttackSettings) -> "Attack":
        values = settings.resolved()
        return cls(
            values["epsilon"],
            settings.is_l2,
            values["steps"],
            values["step_size"],
            values["random_start"],
            values["restarts"],
        )

    def scaled(self, factor: float) -> "Attack":
        return replace(self, epsilon=self.epsilon * factor, step_size=self.step_size * factor)

    def against_labels(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """Perturbs images (batch, channels, height, width) to raise the cross-entropy of their labels (batch,).

        Each restart tries again on the images that the model still classifies correctly.
        """
        attacked = images.clone()
        robust = torch.arange(len(images), device=images.device)
        with evaluation_mode(model):
            for restart in range(self.restarts):
                if restart > 0:
                    with torch.no_grad():
                        robust = robust[model(attacked[robust]).argmax(1) == labels[robust]]
                    if not len(robust):
                        break
                clean = images[robust]
                loss = partial(F.cross_entropy, target=labels[robust], reduction="sum")
                attacked[robust] = self._ascend(model, clean, self._initial_delta(clean), loss)
        return attacked

    def against_prediction(self, model: nn.Module, images: Tensor) -> Tensor:
        """Perturbs images to raise the KL divergence from the model's prediction on the clean ones, for TRADES."""
        with evaluation_mode(model):
            with torch.no_grad():
                clean_logits = model(images)
            delta = _TRADES_START_STD * torch.randn_like(images)
            return self._ascend(model, images, delta, partial(kl_divergence, clean_logits))

    def _ascend(self, model: nn.Module, images: Tensor, delta: Tensor, loss: Callable[[Tensor], Tensor]) -> Tensor:
        # A single step starts outside the range of pixels if the draw does, as Wong et al.'s does on MNIST. Clipped
        # first, every black pixel would end at 0 or ε, and the model would learn that pattern instead of robustness.
        attacked = images + delta if self.steps == 1 else self._project(images, delta)
        for _ in range(self.steps):
            with torch.enable_grad():
                (gradient,) = torch.autograd.grad(loss(model(attacked.requires_grad_()).float()), attacked)
            direction = _normalize(gradient) if self.l2 else gradient.sign()
            attacked = self._project(images, attacked.detach() + self.step_size * direction - images)
        return attacked

    def _initial_delta(self, images: Tensor) -> Tensor:
        """Draws a perturbation uniformly from the ε-ball, or returns zeros if there is no random start."""
        if not self.random_start:
            return torch.zeros_like(images)
        if not self.l2:
            return torch.empty_like(images).uniform_(-self.epsilon, self.epsilon)
        radius = self.epsilon * torch.rand(len(images), 1, 1, 1, device=images.device) ** (1 / images[0].numel())
        return _normalize(torch.randn_like(images)) * radius

    def _project(self, images: Tensor, delta: Tensor) -> Tensor:
        """Projects a perturbation onto the ε-ball, adds it to the images, and clips them to valid pixels."""
        if self.l2:
            delta = delta * (self.epsilon / _l2_norm(delta)).clamp(max=1)
        else:
            delta = delta.clamp(-self.epsilon, self.epsilon)
        return (images + delta).clamp(0, 1)


def kl_divergence(clean_logits: Tensor, attacked_logits: Tensor) -> Tensor:
    """Computes KL(clean ‖ attacked), summed over the batch."""
    clean = clean_logits.float().log_softmax(1)
    attacked = attacked_logits.float().log_softmax(1)
    return F.kl_div(attacked, clean, reduction="sum", log_target=True)


def _l2_norm(images: Tensor) -> Tensor:
    """Returns each image's norm (batch, 1, 1, 1), kept above zero so that it can divide."""
    norm: Tensor = torch.linalg.vector_norm(images, dim=(1, 2, 3), keepdim=True)
    return norm.clamp(min=1e-12)


def _normalize(images: Tensor) -> Tensor:
    # Scaled first: a confident model's gradient is so small that its square would underflow.
    images = images / images.abs().amax((1, 2, 3), keepdim=True).clamp(min=torch.finfo(images.dtype).tiny)
    return images / _l2_norm(images)
