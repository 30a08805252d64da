"""The script after the port: python port.py [KEY=VALUE ...]."""

import sys

import torch
from segmentation import Discs, UNet, dice, segmentation_loss

import raytrain


class Segmentation(raytrain.Task):
    """Holds what was the body of the training loop."""

    metrics = {"dice": "max"}

    def loss(self, rows: raytrain.Slice) -> raytrain.Loss:
        images, masks = rows
        logits = self.model(images)
        return raytrain.Loss.mean(segmentation_loss(logits, masks), len(images), dice=dice(logits > 0, masks))

    def samples(self, review: raytrain.Review) -> dict[str, torch.Tensor]:
        images, _ = review.example
        return {"masks": torch.cat([images, self.model(images).sigmoid()])}


CONFIG = {
    "run": {"dir": "runs/unet"},
    "data": {"kind": Discs, "loaders": 1},
    "model": UNet,
    "task": Segmentation,
    "optimizer": {"kind": "adamw", "lr": 1e-2, "weight_decay": 0.01, "schedule": "cosine"},
    "train": {"epochs": 8, "batch_size": 16, "micro_batch_size": 8},
    "cluster": {"workers": "auto"},
}

if __name__ == "__main__":
    raytrain.train(CONFIG, *sys.argv[1:])
