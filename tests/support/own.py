"""Users' own Datasets, tasks, optimizers and schedules."""

import json
import random
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import raytrain
from raytrain import Loss, Task
from tests.support.images import COLOURS, coloured


def own(data="Points", task="Separating", model="Plane", **data_args):
    """An epoch of Points has 7 batches, of which the last has one row."""
    return {
        "run": {"dir": "run"},
        "data": {"kind": f"{__name__}:{data}", "args": data_args},
        "model": f"{__name__}:{model}",
        "task": f"{__name__}:{task}",
        "optimizer": {"lr": 0.05},
        "train": {"steps": 20, "batch_size": 8, "micro_batch_size": 3},
        "log": {"every_steps": 1},
        "cluster": {"launcher": "local", "gpus_per_worker": 0},
        "tracking": {"uri": "none"},
    }


class Points(torch.utils.data.Dataset):
    """One in seven is positive. Each is shaken by all three global generators."""

    def __init__(self, split, count=49):
        self.targets = [int(index % 7 == 0) for index in range(count if split == "train" else 21)]
        self.weights = [float(index < 2) for index in range(len(self.targets))]
        self.offsets = torch.randn(len(self.targets), 2)

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        noise = torch.randn(2) + random.gauss(0, 1) + np.random.normal()
        return self.offsets[index] + 2 * self.targets[index] + 0.2 * noise, self.targets[index], index


class Ragged:
    """Sequences of different lengths, with a collate of their own and no split."""

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.rand(1 + index % 3, 2) + index % 2, index % 2

    def collate_fn(self, samples):
        points = nn.utils.rnn.pad_sequence([points for points, _ in samples], batch_first=True).amax(1)
        return {
            "points": points,
            "labels": torch.tensor([label for _, label in samples]),
            "names": ["a"] * len(samples),
        }


class Squares:
    classes = COLOURS

    def __init__(self, train):
        self.images, self.labels = coloured(61, train)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return torch.tensor(self.images[index]).movedim(2, 0) / 255 + 0.01 * torch.randn(3, 8, 8), self.labels[index]


class Plane(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 4), nn.Tanh())
        self.head = nn.Linear(4, 1)
        self.register_buffer("reviews", torch.zeros(()))

    def forward(self, points):
        return self.head(self.body(points)).squeeze(1) + 0.1 * self.reviews


class Separating(Task):
    metrics = {"auroc": "max"}

    def loss(self, rows):
        points, labels, _ = rows
        scores = self.model(points) + 0.01 * np.random.normal() * self.model.training
        loss = F.binary_cross_entropy_with_logits(scores, labels.float(), reduction="sum")
        return Loss(loss, len(labels), {"positives": labels.sum()}, gather={"scores": scores, "labels": labels})

    def summarize(self, means, totals):
        return {**means, "auroc": raytrain.auroc(totals["scores"], totals["labels"])} if "scores" in totals else means

    def scalars(self):
        return {"bias": self.model.head.bias[0]}

    def samples(self, review):
        return {"a/picture": torch.rand(2, 1, 4, 4), "words": f"step {review.step}"}


class Watching(Separating):
    def loss(self, rows):
        if self.model.training:
            with open("seen.jsonl", "a") as file:
                print(json.dumps([rows[2].tolist(), rows[0].tolist()]), file=file)
        return super().loss(rows)


def seen():
    """The indices and the points of all the training slices. Clears the record."""
    slices = [json.loads(line) for line in Path("seen.jsonl").read_text().splitlines()]
    Path("seen.jsonl").unlink()
    return [[item for each in slices for item in each[part]] for part in (0, 1)]


class Reviewing(Separating):
    def after_evaluation(self, review):
        self.model.reviews += 1 + torch.rand(())
        with open("reviews.jsonl", "a") as file:
            record = [
                review.step,
                review.metrics["auroc"],
                *(review.totals[name].tolist() for name in ("scores", "labels")),
            ]
            print(json.dumps(record), file=file)


class Remembering(Separating):
    def __init__(self, model, rows_first=True):
        super().__init__(model)
        self.rows_first = rows_first

    def loss(self, rows):
        points = rows[0]
        plain = super().loss(rows)
        (mean, nothing), ages = (
            (rows.carry["pair"], rows.carry[7]) if rows.carry else ((0 * points, None), [0 * points])
        )
        assert (type(ages), nothing) == (list, None)
        carry = {"pair": (0.5 * mean + points, None), 7: [ages[0] + 1 if self.rows_first else points[None]]}
        return Loss(
            plain.total + self.model(mean).square().sum(),
            plain.count,
            {"age": ages[0].mean(1).sum()},
            carry,
            plain.gather,
        )


class Forgetful(Separating):
    """It keeps state where no checkpoint sees it."""

    calls = 0

    def loss(self, rows):
        self.calls += 1
        plain = super().loss(rows)
        return Loss(plain.total * (1 + self.calls % 5), plain.count, gather=plain.gather)


class Counting(torch.optim.Optimizer):
    """Its state has a number, a list and a count in the group."""

    def __init__(self, params, lr, memory=2):
        super().__init__(params, {"lr": lr, "calls": 0})
        self.memory = memory

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["calls"] += 1
            for parameter in group["params"]:
                state = self.state[parameter]
                state["count"] = state.get("count", 0) + 1
                state["recent"] = [*state.get("recent", []), parameter.grad.clone()][-self.memory :]
                parameter -= group["lr"] * sum(state["recent"]) / (state["count"] + group["calls"]) ** 0.5


def halving(step, steps, floor=0.0):
    return max(floor, 0.5 ** (4 * step // steps))


def darkened(images, by):
    return images * (1 - by * torch.rand(len(images), 1, 1, 1))
