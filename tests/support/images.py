"""Small sets of images, and runs on them."""

import numpy as np
import torch

from raytrain.config.loading import load_config
from raytrain.data.images.schema import ImageSchema, Shape
from raytrain.engine.building import build_task
from raytrain.tasks.task import Slice

# An epoch has 7 batches. Each has three slices, and the last has one row.
IMAGES = {
    "run": {"dir": "run"},
    "data": {"train": "train.npz", "valid": "valid.npz"},
    "task": {"kind": "classifier"},
    "train": {"steps": 14, "batch_size": 10, "micro_batch_size": 4},
    "log": {"every_steps": 1},
    "cluster": {"launcher": "local", "gpus_per_worker": 0},
    "tracking": {"uri": "none"},
}
COLOURS = ["blue", "green", "red"]


def coloured(count, seed):
    """Dark noise, with a bright square in the class's colour."""
    generator = np.random.default_rng(seed)
    images = generator.integers(0, 60, (count, 8, 8, 3), dtype=np.uint8)
    labels = np.arange(count) % 3
    for image, label in zip(images, labels, strict=True):
        image[1:6, 1:6, 2 - label] += 190
    return images, labels


def write_images():
    for seed, (name, count) in enumerate((("train", 61), ("valid", 18))):
        images, labels = coloured(count, seed)
        np.savez(f"{name}.npz", images=images, labels=np.array(COLOURS)[labels])


def image_task(*overrides, shape=(8, 8, 3), classes=COLOURS, counts=None):
    channels = shape[2]
    schema = ImageSchema(Shape(*shape), classes, counts or [1] * len(classes), [0.4] * channels, [0.3] * channels)
    return build_task(load_config(IMAGES, overrides), schema, torch.device("cpu"))


def image_slice(count=6, epoch=0.0):
    images, labels = coloured(count, 7)
    return Slice({"image": torch.tensor(images), "label": torch.tensor(labels)}, epoch=epoch)


def as_floats(rows):
    return rows["image"].movedim(3, 1) / 255
