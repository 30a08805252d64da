"""Models, tasks and tables for tests of `predict` and of exports."""

import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

from raytrain import Loss, Task
from tests.support.images import COLOURS, IMAGES, coloured

TABLE = {**IMAGES, "data": {"kind": "table", "train": "rows.csv", "label_column": "label"}, "model": "softmax"}
KEYWORDS = {**IMAGES, "data": f"{__name__}:Words", "model": f"{__name__}:Masked", "task": f"{__name__}:Tagging"}


def write_table():
    generator = random.Random(0)
    lines = ["size,colour,label"]
    for _ in range(60):
        size = generator.uniform(0, 10)
        lines.append(f"{size:.2f},{generator.choice(COLOURS)},{'large' if size > 5 else 'small'}")
    Path("rows.csv").write_text("\n".join(lines) + "\n")


def write_photos(count, folder="photos"):
    """Their classes are the colours in turn."""
    Path(folder).mkdir(parents=True)
    for number, image in enumerate(coloured(count, 5)[0]):
        Image.fromarray(image).save(f"{folder}/{number:03d}.png")


class Words:
    """Each sample's first column is not one that the model takes."""

    def __len__(self):
        return 40

    def __getitem__(self, index):
        ids = torch.tensor([index % 2 + 2, 1, index % 5])
        return {"index": index, "mask": torch.tensor([1, 1, 0]), "labels": index % 2, "ids": ids}


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 2)

    def forward(self, ids, mask, labels=None):
        return {"logits": (self.embedding(ids) * mask[..., None]).sum(1).view(len(ids), -1), "cache": None}


class Tagging(Task):
    def loss(self, rows):
        logits = self.model(ids=rows["ids"], mask=rows["mask"])["logits"]
        return Loss.mean(F.cross_entropy(logits, rows["labels"]), len(logits))


class Folder:
    """Reads the PNG files of a folder, which have labels only in training."""

    classes = COLOURS

    def __init__(self, root):
        self.files = sorted(Path(root).iterdir())
        self.is_labelled = root == "photos"

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = torch.tensor(np.asarray(Image.open(self.files[index]))).movedim(2, 0) / 255
        return (image, index % 3) if self.is_labelled else (image,)


class Brightness(Task):
    """Its `predict` gets images from 0 to 1, and has two outputs."""

    def loss(self, rows):
        return Loss.mean(
            F.cross_entropy(self.model(rows["image"].movedim(3, 1) / 255), rows["label"].long()), len(rows["label"])
        )

    def predict(self, rows):
        return {"scores": self.model(rows["image"]), "mean": rows["image"].mean((1, 2, 3))}


class Dropping(nn.Linear):
    """Draws random numbers in evaluation mode too."""

    def __init__(self):
        super().__init__(192, 3)

    def forward(self, images):
        return super().forward(images.flatten(1)) + torch.randn_like(images[:, :, 0, 0])
