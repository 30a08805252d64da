"""FGSM and PGD under L∞ and L2, on images from 0 to 1."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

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

    epsilon: Any
    """It and the step size are numbers, or tensors of one number."""
    l2: bool
    steps: int
    step_size: Any
    random_start: bool
    restarts: int

    @classmethod
    def of(cls, settings: AttackSettings) -> "Attack":
        values = {"steps": 0, "step_size": 0, "random_start": False, **settings.resolved()}
        return cls(
            values["epsilon"],
            settings.is_l2,
            values["steps"],
            values["step_size"],
            values["random_start"],
            values["restarts"],
        )

    def scaled(self, factor: Tensor | float) -> "Attack":
        return replace(self, epsilon=self.epsilon * factor, step_size=self.step_size * factor)

    def against_labels(self, model: nn.Module, images: Tensor, labels: Tensor, may_wait: bool = True) -> Tensor:
        """Perturbs images (batch, channels, height, width) to raise the cross-entropy of their labels (batch,).

        Each restart tries again on the images that the model still classifies correctly. It spares the work on the
        others only if it `may_wait` for the device to say which they are.
        """

        def attempt(rows: Tensor | slice) -> Tensor:
            return self._attempt(model, images[rows], labels[rows])

        with evaluation_mode(model):
            attacked = attempt(slice(None))
            for _ in range(1, self.restarts):
                with torch.no_grad():
                    robust = model(attacked).argmax(1) == labels
                if not may_wait:
                    attacked = attempt(slice(None)).where(robust[:, None, None, None], attacked)
                elif robust.any():
                    attacked[robust] = attempt(robust)
                else:
                    break
        return attacked

    def against_prediction(self, model: nn.Module, images: Tensor) -> Tensor:
        """Perturbs images to raise the KL divergence from the model's prediction on the clean ones, for TRADES."""
        with evaluation_mode(model):
            with torch.no_grad():
                clean_logits = model(images)
            delta = _TRADES_START_STD * torch.randn_like(images)
            return self._ascend(model, images, delta, partial(kl_divergence, clean_logits))

    def _attempt(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        loss = partial(F.cross_entropy, target=labels, reduction="sum")
        return self._ascend(model, images, self._initial_delta(images), loss)

    def _ascend(self, model: nn.Module, images: Tensor, delta: Tensor, loss: Callable[[Tensor], Tensor]) -> Tensor:
        # A single step starts outside the range of pixels if the draw does, as Wong et al.'s does on MNIST. Clipped
        # first, every black pixel would end at 0 or ε, and the model would learn that pattern instead of robustness.
        project = self._projection(images)
        attacked = images + delta if self.steps == 1 else project(images + delta)
        with casts_reused(images.device.type):
            for _ in range(self.steps):
                with torch.enable_grad():
                    (gradient,) = torch.autograd.grad(loss(model(attacked.requires_grad_()).float()), attacked)
                direction = normalize(gradient) if self.l2 else gradient.sign()
                attacked = project(attacked.detach() + self.step_size * direction)
        return attacked

    def _initial_delta(self, images: Tensor) -> Tensor:
        """Draws a perturbation uniformly from the ε-ball, or returns zeros if there is no random start."""
        if not self.random_start:
            return torch.zeros_like(images)
        if not self.l2:
            return torch.empty_like(images).uniform_(-1, 1).mul_(self.epsilon)
        radius: Tensor = self.epsilon * torch.rand(len(images), 1, 1, 1, device=images.device) ** (
            1 / images[0].numel()
        )
        return normalize(torch.randn_like(images)) * radius

    def _projection(self, images: Tensor) -> Callable[[Tensor], Tensor]:
        """Returns the map that brings attacked images into the ε-ball around these, and clips them to valid pixels."""
        if not self.l2:
            return partial(
                torch.clamp, min=(images - self.epsilon).clamp(0, 1), max=(images + self.epsilon).clamp(0, 1)
            )

        def project(attacked: Tensor) -> Tensor:
            delta = attacked - images
            factor: Tensor = self.epsilon / l2_norm(delta)
            return (images + delta * factor.clamp(max=1)).clamp(0, 1)

        return project


def kl_divergence(clean_logits: Tensor, attacked_logits: Tensor) -> Tensor:
    """Computes KL(clean ‖ attacked), summed over the batch."""
    clean = clean_logits.float().log_softmax(1)
    attacked = attacked_logits.float().log_softmax(1)
    return F.kl_div(attacked, clean, reduction="sum", log_target=True)


@contextlib.contextmanager
def casts_reused(device: str) -> Iterator[None]:
    """Has autocast convert each weight once for all of an attack's steps, and forget the result afterwards."""
    if not torch.is_autocast_enabled(device):
        yield
        return
    try:
        with torch.autocast(device, cache_enabled=True):
            yield
    finally:
        torch.clear_autocast_cache()


def l2_norm(images: Tensor) -> Tensor:
    """Returns each image's norm (batch, 1, 1, 1), kept above zero so that it can divide."""
    norm: Tensor = torch.linalg.vector_norm(images, dim=(1, 2, 3), keepdim=True)
    return norm.clamp(min=1e-12)


def normalize(images: Tensor) -> Tensor:
    # Scaled first: a confident model's gradient is so small that its square would underflow.
    images = images / images.abs().amax((1, 2, 3), keepdim=True).clamp(min=torch.finfo(images.dtype).tiny)
    return images / l2_norm(images)
