"""Trains mnist-fgsm, then gives a plain loop the same first weights, rows and seeds, and compares the two models.

python benchmarks/paired_fgsm.py MNIST_FOLDER

The plain loop runs twice: rounding as raytrain does, and with the attack of plain_fgsm.py, which rounds otherwise.
"""

import contextlib
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import raytrain
from benchmarks.plain_fgsm import BATCH, EPOCHS, EPSILON, IMAGES, digits, network, one_step, rate, withstanding
from raytrain.tasks.adversarial import AdversarialTraining

SLICES_PER_STEP = 2


@dataclass
class Recording:
    """What a plain loop needs to repeat a run: its first weights and its slices. `last` has its final weights."""

    first: list[Tensor] = field(default_factory=list)
    slices: list[tuple[int, list[int]]] = field(default_factory=list)
    """Each slice's seed, and its rows in the source file."""
    last: list[Tensor] = field(default_factory=list)


def record(source: Path, images: Tensor) -> Recording:
    places = {image.numpy().tobytes(): place for place, image in enumerate((images * 255).round().byte())}
    recording = Recording()
    loss = AdversarialTraining.loss

    def recorded_loss(task, rows):
        if not recording.slices:
            recording.last = list(task.model.parameters())
            recording.first = [parameter.detach().clone() for parameter in recording.last]
        source_rows = [places[image.numpy().tobytes()] for image in rows["image"]]
        recording.slices.append((torch.initial_seed(), source_rows))
        return loss(task, rows)

    overrides = [f"data.train={source}", "cluster.launcher=local", "tracking.uri=none", "eval.every_steps=5900"]
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        mock.patch.object(AdversarialTraining, "loss", recorded_loss),
    ):
        raytrain.train("mnist-fgsm", *overrides)
    return recording


def one_step_rounding_alike(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    """FGSM with raytrain's order of additions, and with its strides, which choose the convolution's kernel."""
    images = images.view(-1, 28, 28, 1).permute(0, 3, 1, 2)
    start = (images + torch.empty_like(images).uniform_(-1, 1) * EPSILON).requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(start), labels, reduction="sum"), start)
    lowest = (images - EPSILON).clamp(0, 1)
    highest = (images + EPSILON).clamp(0, 1)
    return (start.detach() + 0.375 * gradient.sign()).clamp(lowest, highest)


def replay(recording: Recording, images: Tensor, labels: Tensor, attack: Callable[..., Tensor]) -> nn.Module:
    model = network()
    for parameter, first in zip(model.parameters(), recording.first, strict=True):
        parameter.data.copy_(first)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    steps = len(recording.slices) // SLICES_PER_STEP
    for step in range(steps):
        optimizer.zero_grad()
        for seed, rows in recording.slices[step * SLICES_PER_STEP : (step + 1) * SLICES_PER_STEP]:
            torch.default_generator.manual_seed(seed)
            attacked = attack(model, images[rows], labels[rows])
            F.cross_entropy(model(attacked), labels[rows], reduction="sum").backward()
        for parameter in model.parameters():
            parameter.grad /= BATCH
        optimizer.param_groups[0]["lr"] = rate((step + 1) * EPOCHS / steps)
        optimizer.step()
    return model


def main() -> None:
    folder = Path(sys.argv[1]).resolve()
    images, labels = digits(folder)
    recording = record(folder / IMAGES, images)
    held_out = sorted(set(range(len(labels))).difference(*(rows for _, rows in recording.slices)))
    torch.set_num_threads(1)
    for name, attack in (("Rounding alike", one_step_rounding_alike), ("Rounding otherwise", one_step)):
        model = replay(recording, images, labels, attack)
        pairs = zip(model.parameters(), recording.last, strict=True)
        distance = max(float((plain - ours).detach().abs().max()) for plain, ours in pairs)
        torch.manual_seed(0)
        robust = withstanding(model, images[held_out], labels[held_out])
        print(f"{name}: weights differ by up to {distance:g}; {robust:.1%} of the held-out digits withstand PGD.")


if __name__ == "__main__":
    main()
