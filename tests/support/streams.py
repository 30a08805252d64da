"""IterableDatasets of numbered samples, of all the kinds that people write."""

import itertools
import os
import random

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from tests.support import shards
from tests.support.own import Squares

COUNT = 53


def streamed(kind, **arguments):
    """An epoch of 53 samples has 7 batches, of three slices."""
    return {
        "run": {"dir": "run"},
        "data": {"kind": f"{__name__}:{kind}", "args": arguments},
        "model": f"{shards.__name__}:Mean",
        "task": f"{shards.__name__}:Recording",
        "train": {"steps": 14, "batch_size": 8, "micro_batch_size": 3},
        "log": {"every_steps": 1},
        "cluster": {"launcher": "local", "gpus_per_worker": 0},
        "tracking": {"uri": "none"},
    }


def sample(number):
    return torch.tensor([number % 3, number % 2, 1.0]) + 0.1 * torch.randn(3), number


class Whole(IterableDataset):
    """It knows nothing of workers."""

    def __init__(self, split, count=COUNT):
        self.numbers = list(range(count if split == "train" else 11))

    def __iter__(self):
        return map(sample, self.numbers)


class Sized(Whole):
    def __len__(self):
        return len(self.numbers)


class Uneven(Whole):
    """It deals out four files of very different lengths by rank and by worker, and shuffles each."""

    def own_files(self):
        files = [self.numbers[:2], self.numbers[2:7], self.numbers[7:9], self.numbers[9:]]
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        files = files[rank::ranks][int(os.environ.get("RANK", 0)) :]
        return files[get_worker_info().id :: get_worker_info().num_workers]

    def __iter__(self):
        for file in self.own_files():
            yield from map(sample, random.sample(file, len(file)))


class Stateful(Sized):
    """It draws its order as it starts, and notes in a file how many samples it has read."""

    def __init__(self, split, count=COUNT):
        super().__init__(split, count)
        self.done = 0
        self.is_training = split == "train"

    def __iter__(self):
        own = self.numbers[get_worker_info().id :: get_worker_info().num_workers]
        for number in random.sample(own, len(own))[self.done :]:
            self.done += 1
            with open("read.txt", "a") as file:
                file.write("." * self.is_training)
            yield sample(number)

    def state_dict(self):
        return {"done": torch.tensor(self.done)}

    def load_state_dict(self, state):
        self.done = int(state["done"])


class Forgetting(Stateful):
    """Its state is always one sample ahead."""

    def state_dict(self):
        return {"done": self.done + 1}


def endless(split):
    numbers = itertools.count() if split == "train" else range(11)
    return (sample(number) for number in numbers)


class EndlessWithLength(Sized):
    def __iter__(self):
        return map(sample, itertools.count(get_worker_info().id, get_worker_info().num_workers))


class Epochs(Whole):
    def set_epoch(self, epoch):
        self.numbers = [number + 100 * epoch for number in self.numbers]


class Unseeded(Whole):
    def __iter__(self):
        return map(sample, random.SystemRandom().sample(self.numbers, len(self.numbers)))


def from_hub_library(split, files=4, buffer=0):
    import datasets

    rows = datasets.Dataset.from_dict({"number": range(COUNT if split == "train" else 11)})
    stream = rows.to_iterable_dataset(num_shards=files)
    if buffer:
        stream = stream.shuffle(seed=0, buffer_size=buffer)
    return stream.map(lambda row: {"colour": sample(row["number"])[0].tolist()})


def from_webdataset(split):
    import webdataset

    pattern = "shards/train-{0..2}.tar" if split == "train" else "shards/valid-0.tar"
    stream = webdataset.WebDataset(pattern, shardshuffle=False).shuffle(8, seed=1).decode("pil")
    return stream.map(lambda each: shards.shaken(each, split == "train"))


def pairs(rows):
    return torch.tensor([row["colour"] for row in rows]), torch.tensor([row["number"] for row in rows])


class Labelled(Whole):
    def __init__(self, split, count=COUNT, named=False):
        super().__init__(split, count)
        if named:
            self.classes = ["a", "b"]

    def __iter__(self):
        return ((sample(number)[0], 2 if number == 300 else number % 2) for number in self.numbers)


class Points(IterableDataset):
    """The regression of `tests.support.poison`, as a stream."""

    def __init__(self, count, seed):
        from tests.support.poison import points

        self.points = points(count, seed)

    def __iter__(self):
        return iter(
            self.points[index] for index in range(get_worker_info().id, len(self.points), get_worker_info().num_workers)
        )


def squares(split, streamed):
    """Labelled images, which are a stream in one split and have an index in the other."""
    images = Squares(split == "train")
    return (images[index] for index in range(len(images))) if split == streamed else images
