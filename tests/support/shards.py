"""Tar shards and Parquet as their own libraries write them, with transforms and a task that record what they get."""

import io
import json
import random
import tarfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from raytrain import Loss, Task
from raytrain.config.loading import load_config
from raytrain.data.prepared.store import DataStore
from raytrain.user_dataset.loaders import loaders_for
from raytrain.user_dataset.loading import Request
from tests.support.images import COLOURS, IMAGES
from tests.support.ranks import KillAfter, finish_on, train_on
from tests.support.runs import curve, train, warnings

SHARDS = {
    **IMAGES,
    "data": {"kind": "webdataset", "train": "shards/train-{0..2}.tar", "valid": "shards/valid-0.tar"},
    "model": {"kind": "resnet", "layers": 8, "width": 4},
}
PARQUET = {"data": {"kind": "parquet", "train": "shards/train-*.parquet", "valid": "shards/valid-0.parquet"}}
OWN_TASK = {"task.kind": f"{__name__}:Recording", "model": f"{__name__}:Mean"}


def picture(number):
    """Noise of its own size, in the colour of its class."""
    generator = np.random.default_rng(number)
    pixels = generator.integers(0, 60, (9 + number % 4, 14 - number % 5, 3), dtype=np.uint8)
    pixels[..., 2 - number % 3] += 190
    return Image.fromarray(pixels)


def encoded(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def numbers_by_shard(shards=3, each=21):
    return {f"train-{shard}": range(shard * each, (shard + 1) * each) for shard in range(shards)} | {
        "valid-0": range(900, 912)
    }


def write_tars(folder="shards", suffix=".tar", **sizes):
    import webdataset

    Path(folder).mkdir(exist_ok=True)
    for name, numbers in numbers_by_shard(**sizes).items():
        with webdataset.TarWriter(f"{folder}/{name}{suffix}", mtime=0) as shard:
            for number in numbers:
                image = {("png", "jpg")[number % 2]: picture(number)}
                shard.write({"__key__": f"s/{number:05}", **image, "cls": number % 3, "json": {"number": number}})


def write_parquet(folder="shards", **sizes):
    import datasets

    Path(folder).mkdir(exist_ok=True)
    features = {
        "image": datasets.Image(),
        "label": datasets.ClassLabel(names=COLOURS),
        "number": datasets.Value("int64"),
    }
    for name, numbers in numbers_by_shard(**sizes).items():
        rows = [{"image": picture(number), "label": number % 3, "number": number} for number in numbers]
        table = datasets.Dataset.from_list(rows, datasets.Features(features))
        table.to_parquet(f"{folder}/{name}.parquet", batch_size=5)


def write_members(path, members):
    """A tar file of these names and contents, in their order."""
    with tarfile.open(path, "w") as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))


def members_of(path):
    with tarfile.open(path) as tar:
        return [(info.name, tar.extractfile(info).read()) for info in tar]


def samples_of(*overrides, split="train"):
    """Every sample of a split as a transform gets it, in the order of the index."""
    own = {"data.transform": f"{__name__}:unchanged", "data.collate": "builtins:list", "data.valid_fraction": 0}
    config = load_config(SHARDS, [OWN_TASK, own, *overrides])
    with DataStore(config, lambda _: None).staged() as prepared:
        rows = prepared.dataset.splits[split]
        loader = loaders_for(config, prepared.dataset, [split])[split]
        (samples,) = loader.load([Request(rows.take(np.arange(len(rows))), (split, 0, 0), 0)])
        return samples


def image_in(sample):
    return next(value for value in sample.values() if isinstance(value, Image.Image))


def number_of(sample):
    return sample["json"]["number"] if "json" in sample else sample["number"]


def unchanged(sample):
    return sample


def shaken(sample, train, fails_at=None):
    """The image's colour, with noise from all three global generators in training."""
    if number_of(sample) == fails_at:
        raise KeyError("the transform's own bug")
    noise = torch.randn(3) + random.gauss(0, 1) + np.random.normal()
    colour = torch.tensor(np.asarray(image_in(sample)).mean((0, 1)) / 255, dtype=torch.float32)
    return colour + 0.1 * noise * train, number_of(sample)


class Resized:
    def __init__(self, train, side=8, label=None):
        self.train = train
        self.side = side
        self.label = label

    def __call__(self, sample):
        image = image_in(sample).resize((self.side or image_in(sample).width,) * 2)
        image = image.rotate(90 * random.randrange(4) * self.train)
        return image, sample["cls"] if self.label is None else self.label


class Mean(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)


class Recording(Task):
    """Notes the numbers of each training slice in a file, by the step."""

    def loss(self, rows):
        colours, numbers = rows
        if self.model.training:
            with open("seen.jsonl", "a") as file:
                print(json.dumps([rows.step, numbers.tolist()]), file=file)
        return Loss((self.model(colours).squeeze(1) - numbers % 3).square().sum(), len(numbers))


class Captioned(Task):
    def loss(self, rows):
        assert (rows["image"].dtype, rows["image"].shape[1:]) == (torch.uint8, (9, 14, 3))
        assert [each["number"] % 3 for each in rows["json"]] == rows["label"].tolist() == rows["cls"].tolist()
        return Loss(self.model(rows["image"].float().mean((1, 2)) / 255).square().sum(), len(rows["label"]))


def seen_by_step():
    """Each step's slices, sorted. One that ran twice counts once. Clears the record."""
    steps = {}
    for line in Path("seen.jsonl").read_text().splitlines():
        step, numbers = json.loads(line)
        steps.setdefault(step, set()).add(tuple(numbers))
    Path("seen.jsonl").unlink()
    return [sorted(steps[step]) for step in sorted(steps)]


def numbers_in(steps):
    return [number for slices in steps for numbers in slices for number in numbers]


def require_same_samples_under_kills(config, *overrides, seed=0, steps):
    """Kills a run at random steps and resumes it on random workers. Returns what it saw, like the unbroken run."""
    overrides = (*overrides, "checkpoint.every_steps=2", f"train.steps={steps}")
    unbroken = train(*overrides, "run.dir=unbroken", config=config)
    expected = seen_by_step()
    generator = random.Random(seed)
    workers = generator.sample([1, 2, 3], 3)
    for step in sorted(generator.sample(range(3, steps), 2)):
        count = workers.pop()
        loaders = f"data.loaders={generator.randrange(3)}"
        results = train_on(count, *overrides, loaders, config=config, setup=KillAfter(step))
        assert results == [None] * count, results
    resumed = finish_on(workers.pop(), *overrides, config=config)
    assert (resumed.weights_sha256, curve("valid/loss")) == (unbroken.weights_sha256, curve("valid/loss", "unbroken"))
    assert seen_by_step() == expected
    assert "stream" not in warnings()
    return expected
