"""Auto-PGD (Croce and Hein, 2020), which halves its step size for each image whose loss has stopped rising."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.errors import InputError
from raytrain.tasks.attacks import Attack, casts_reused, normalize

_MOMENTUM = 0.25
_RISING_SHARE = 0.75


@dataclass(frozen=True)
class Apgd(Attack):
    """It never waits for the device, so a step that trains on it can be replayed."""

    uses_dlr: bool = False

    def _attempt(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """Returns for each image a point that was misclassified, or else the one with the highest loss."""
        project = self._projection(images)
        current = project(images + self._initial_delta(images))
        with casts_reused(images.device.type):
            loss, gradient, is_fooled = self._probe(model, current, labels)
            previous = best = fooling = current
            best_loss = checked_loss = loss
            best_gradient = gradient
            step_size = self.step_size * torch.ones_like(loss)
            was_halved = torch.ones_like(is_fooled)
            for window, length in enumerate(_windows(self.steps)):
                rises = torch.zeros_like(loss)
                for index in range(length):
                    ahead = project(current + step_size * (normalize(gradient) if self.l2 else gradient.sign()))
                    momentum = _MOMENTUM if window or index else 0
                    moved = current + (1 - momentum) * (ahead - current) + momentum * (current - previous)
                    previous = current
                    current = project(moved)
                    last_loss = loss
                    loss, gradient, is_wrong = self._probe(model, current, labels)
                    rises = rises + (loss > last_loss)
                    fooling = current.where(is_wrong, fooling)
                    is_fooled = is_fooled | is_wrong
                    is_best = loss > best_loss
                    best = current.where(is_best, best)
                    best_gradient = gradient.where(is_best, best_gradient)
                    best_loss = loss.where(is_best, best_loss)
                was_halved = (rises <= _RISING_SHARE * length) | (~was_halved & (best_loss <= checked_loss))
                checked_loss = best_loss
                step_size = (step_size / 2).where(was_halved, step_size)
                current = best.where(was_halved, current)
                gradient = best_gradient.where(was_halved, gradient)
        return fooling.where(is_fooled, best)

    def _probe(self, model: nn.Module, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each image's loss, its gradient, and whether it is misclassified. Each has four dimensions."""
        with torch.enable_grad():
            images = images.detach().requires_grad_()
            logits = model(images).float()
            losses = _dlr(logits, labels) if self.uses_dlr else F.cross_entropy(logits, labels, reduction="none")
            (gradient,) = torch.autograd.grad(losses.sum(), images)
        return losses.detach().view(-1, 1, 1, 1), gradient, (logits.argmax(1) != labels).view(-1, 1, 1, 1)


def _windows(steps: int) -> Iterator[int]:
    """Yields the steps from one check of the step size to the next: 22% of all at first, and down by 3% to 6%."""
    length, decrease, shortest = (max(1, int(share * steps)) for share in (0.22, 0.03, 0.06))
    while steps > 0:
        yield min(length, steps)
        steps -= length
        length = max(length - decrease, shortest)


def _dlr(logits: Tensor, labels: Tensor) -> Tensor:
    """The difference of logits ratio, which no scaling of the logits can flatten."""
    if logits.shape[1] < 3:
        raise InputError("The attack's loss is dlr, which needs three classes or more. Use cross_entropy.")
    top, order = logits.topk(3)
    rival = top[:, 1].where(order[:, 0] == labels, top[:, 0])
    true = logits.gather(1, labels[:, None])[:, 0]
    return (rival - true) / (top[:, 0] - top[:, 2] + 1e-12)
