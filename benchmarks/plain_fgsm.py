"""The recipe of mnist-fgsm without raytrain, to show its spread: python benchmarks/plain_fgsm.py MNIST_FOLDER SEED"""

import gzip
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

EPSILON = 0.3
BATCH = 100
EPOCHS = 10
HELD_OUT = 1000
IMAGES = "train-images-idx3-ubyte.gz"
LABELS = "train-labels-idx1-ubyte.gz"


def read(file: Path, header: int) -> Tensor:
    return torch.tensor(np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=header))


def digits(folder: Path) -> tuple[Tensor, Tensor]:
    return read(folder / IMAGES, 16).view(-1, 1, 28, 28) / 255, read(folder / LABELS, 8).long()


def network() -> nn.Module:
    convolutions = [nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()]
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(1568, 100), nn.ReLU(), nn.Linear(100, 10))


def rate(epoch: float) -> float:
    return float(np.interp(epoch, [0, 4, EPOCHS], [0, 5e-3, 0]))


def one_step(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    change = torch.empty_like(images).uniform_(-EPSILON, EPSILON).requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(images + change), labels), change)
    return (images + (change.detach() + 0.375 * gradient.sign()).clamp(-EPSILON, EPSILON)).clamp(0, 1)


def pgd(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    attacked = (images + torch.empty_like(images).uniform_(-EPSILON, EPSILON)).clamp(0, 1)
    for _ in range(50):
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(attacked.requires_grad_()), labels), attacked)
        attacked = (images + (attacked.detach() + 0.01 * gradient.sign() - images).clamp(-EPSILON, EPSILON)).clamp(0, 1)
    return attacked


def withstanding(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    batches = zip(images.split(BATCH), labels.split(BATCH), strict=True)
    answers = [model(pgd(model, *batch)).argmax(1) for batch in batches]
    return float((torch.cat(answers) == labels).float().mean())


def main() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    images, labels = digits(Path(sys.argv[1]))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    valid = order[:HELD_OUT]
    train = order[HELD_OUT:]
    torch.manual_seed(int(sys.argv[2]))
    model = network()
    optimizer = torch.optim.Adam(model.to(memory_format=torch.channels_last).parameters(), fused=True)
    for epoch in range(EPOCHS):
        batches = train[torch.randperm(len(train))].split(BATCH)
        for done, rows in enumerate(batches, 1):
            optimizer.param_groups[0]["lr"] = rate(epoch + done / len(batches))
            attacked = one_step(model, images[rows], labels[rows])
            optimizer.zero_grad()
            F.cross_entropy(model(attacked), labels[rows]).backward()
            optimizer.step()
    print(f"{withstanding(model, images[valid], labels[valid]):.1%} of the held-out digits withstand PGD.")


if __name__ == "__main__":
    main()
