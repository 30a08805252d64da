"""Writes a GAN's samples to a folder, one to a file."""

import re
import tempfile
from pathlib import Path

import torch

from raytrain.storage.destination import Destination
from raytrain.storage.filesystems import storage_errors
from raytrain.tasks.gan import Generation
from raytrain.tasks.pictures import png_bytes, to_pil_image
from raytrain.tracking.counter import Counter
from raytrain.tracking.terminal import Terminal

_BATCH_IMAGES = 100


@torch.no_grad()
def write_samples(
    task: Generation, count: int, label: int | None, destination: Destination, device: torch.device
) -> None:
    """Without a `label`, a conditional GAN draws the classes in turn. Its files end in their class's name."""
    terminal = Terminal()
    counter = Counter(terminal, "images", count)
    with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch, terminal.live():
        for numbers in torch.arange(count).split(_BATCH_IMAGES):
            labels = numbers % len(task.classes) if label is None else torch.full_like(numbers, label)
            images = task.generate(labels.to(device))
            for number, index, image in zip(numbers.tolist(), labels.tolist(), images, strict=True):
                suffix = "-" + re.sub(r"[^\w.-]+", "-", task.classes[index])[:50] if task.conditional else ""
                with storage_errors("write", scratch):
                    Path(scratch, f"{number:06d}{suffix}.png").write_bytes(png_bytes(to_pil_image(image)))
            counter.show(int(numbers[-1]) + 1)
        destination.publish(Path(scratch))
