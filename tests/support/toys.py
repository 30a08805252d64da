"""Users' own models and tasks, made to be awkward for the engine."""

import builtins
import contextlib
import json
import os
import time
from pathlib import Path

import torch
from torch import nn

from raytrain import Loss, Phase, Task
from raytrain.config.tasks import LanguageSettings
from raytrain.tasks.language import LanguageModelling

DRY_RUN_STEPS = 2


def toy(task, model="Table", samples=40, **task_args):
    """A config whose training data is `samples` different numbers, one for each row."""
    characters = "".join(chr(0x100 + index) for index in range(samples - 1))
    Path("numbers.txt").write_text(characters + "\n", encoding="utf-8")
    return {
        "run": {"dir": "run"},
        "data": {"train": "numbers.txt", "valid": "numbers.txt", "tokenizer": "char"},
        "model": {"kind": f"{__name__}:{model}"},
        "task": {"kind": f"{__name__}:{task}", "args": task_args},
        "optimizer": {"kind": "adam", "lr": 0.01},
        "train": {"steps": 10, "batch_size": 4},
        "log": {"every_steps": 1},
        "checkpoint": {"every_seconds": 120},
        "cluster": {"launcher": "local", "gpus_per_worker": 0},
        "tracking": {"uri": "none"},
    }


class Table(nn.Module):
    def __init__(self, vocabulary_size):
        super().__init__()
        self.rows = nn.Embedding(vocabulary_size, 4)
        self.register_buffer("passes", torch.zeros((), dtype=torch.int64))

    def forward(self, numbers):
        self.passes += self.training
        return self.rows(numbers.long())


class Shrinking(Task):
    def loss(self, rows):
        return Loss(self.model(rows["tokens"]).square().sum(), len(rows["tokens"]))


class Witness(Shrinking):
    """Writes down the rows and a random number of each training slice, in a file for each process."""

    def loss(self, rows):
        if self.model.training:
            with open(f"seen-{os.getpid()}.jsonl", "a") as file:
                print(json.dumps([rows.epoch, rows["tokens"].tolist(), torch.rand(()).item()]), file=file)
        return super().loss(rows)


def witnessed():
    """For each batch in order, its slices as (rows, random number). Clears the record."""
    seen = {}
    for path in Path().glob("seen-*.jsonl"):
        for epoch, rows, draw in map(json.loads, path.read_text().splitlines()):
            seen.setdefault(epoch, set()).add((tuple(rows), draw))
        path.unlink()
    return [sorted(seen[epoch]) for epoch in sorted(seen)]


class Scripted(Shrinking):
    """Validation after step n scores `scores[n - 1]`. It needs one slice for each batch."""

    def __init__(self, model, scores):
        super().__init__(model)
        self.scores = scores

    def evaluate(self, rows):
        return Loss(torch.tensor(float(self.scores[self.model.passes - 1]), dtype=torch.float64), 1)


class Uneven(Task):
    """Row n counts as n % 5 tokens."""

    def loss(self, rows):
        counts = rows["tokens"].long() % 5
        return Loss((self.model(rows["tokens"]).square().sum(1) * counts).sum(), counts.sum())


class Poisoned(Shrinking):
    """The batches at these places in the epoch have no finite gradient. It carries a count of its clean steps."""

    def __init__(self, model, epochs):
        super().__init__(model)
        self.epochs = epochs

    def loss(self, rows):
        plain = super().loss(rows)
        age = rows.carry["age"] + 1 if rows.carry else torch.ones(plain.count)
        poison = float("nan") if self.model.training and round(rows.epoch, 3) in self.epochs else 1.0
        return Loss(plain.total * poison, plain.count, {"age": age.sum()}, {"age": age})


class Greedy(Shrinking):
    def loss(self, rows):
        return torch.empty(1 << 50)


class Faulty(Shrinking):
    def __init__(self, model, rank):
        super().__init__(model)
        self.rank = rank

    def loss(self, rows):
        if rows.epoch > 0.25 and int(os.environ.get("RANK", 0)) == self.rank:
            print("about to fail")
            raise ZeroDivisionError("the task's own bug")
        return super().loss(rows)


class Raising(Shrinking):
    """One rank raises an error of a class in `torch`, `torch.distributed` or Python, at the fourth step."""

    def __init__(self, model, error, text, rank=0):
        super().__init__(model)
        self.error = next(getattr(home, error) for home in (torch, torch.distributed, builtins) if hasattr(home, error))
        self.text = text
        self.rank = rank

    def loss(self, rows):
        if rows.step == 3 and int(os.environ.get("RANK", 0)) == self.rank:
            raise self.error(self.text)
        return super().loss(rows)


class Rivals(nn.Module):
    def __init__(self, vocabulary_size):
        super().__init__()
        self.register_buffer("real", torch.randn(vocabulary_size, 8))
        self.maker = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 8))
        judge = nn.Sequential(
            nn.utils.parametrizations.spectral_norm(nn.Linear(8, 16)), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 1)
        )
        self.critic = nn.ModuleDict({"judge": judge, "rare": nn.Linear(8, 1), "unused": nn.Linear(1, 1)})


class Contest(Task):
    """Two phases, repeats, buffers, a gradient penalty, and parameters that only some slices use, or none."""

    metrics = {}

    def phases(self):
        return [Phase("critic", self.model.critic, self.critic_loss, 5), Phase("maker", self.model.maker, self.loss)]

    def critic_loss(self, rows):
        real = self.model.real[rows["tokens"].long()]
        judge = self.model.critic["judge"]
        fake = self.model.maker(torch.randn(len(real) + 1, 4))[1:].detach()
        mixed = torch.lerp(real, fake, torch.rand(len(real), 1)).requires_grad_()
        (slope,) = torch.autograd.grad(judge(mixed).sum(), mixed, create_graph=True)
        total = (judge(fake) - judge(real)).sum() + 10 * (slope.norm(dim=1) - 1).square().sum()
        if torch.rand(()) < 0.3:
            total = total + self.model.critic["rare"](real).square().sum()
        return Loss(total, len(real))

    def loss(self, rows):
        count = len(rows["tokens"])
        return Loss(-self.model.critic["judge"](self.model.maker(torch.randn(count + 1, 4))).sum(), count)


class Gated(LanguageModelling):
    """The language task, but while the file `gate` exists it waits in its second epoch, and leaves its process id."""

    def __init__(self, model, schema, gate):
        super().__init__(model, LanguageSettings(window=6, sample_tokens=5), schema)
        self.gate = Path(gate)

    def loss(self, rows):
        while rows.epoch > 1.25 and self.gate.exists():
            self.gate.with_name(f"waiting-{os.getpid()}").touch()
            time.sleep(0.05)
        return super().loss(rows)


class Slowed(LanguageModelling):
    """The language task. While the file `gate` exists, each slice sleeps for as many seconds as that file says."""

    def __init__(self, model, schema, gate, rank=None, when="loss"):
        super().__init__(model, LanguageSettings(window=6, sample_tokens=5), schema)
        self.gate = Path(gate)
        self.rank = rank
        self.when = when

    def loss(self, rows):
        is_due = self.model.training if self.when == "loss" else not self.model.training and rows.step > DRY_RUN_STEPS
        if is_due and self.rank in (None, int(os.environ.get("RANK", 0))):
            with contextlib.suppress(FileNotFoundError, ValueError):
                seconds = float(self.gate.read_text())
                self.gate.with_name("slowed").touch()
                time.sleep(seconds)
        return super().loss(rows)


class Flaky(Shrinking):
    """Rank 1 raises what a failing GPU would, once at each of these places in the epoch."""

    def __init__(self, model, epochs, count_file):
        super().__init__(model)
        self.epochs = epochs
        self.count = Path(count_file)

    def loss(self, rows):
        done = len(self.count.read_text()) if self.count.exists() else 0
        if os.environ.get("RANK") == "1" and self.model.training and self.epochs[done:][:1] == [round(rows.epoch, 3)]:
            self.count.write_text("x" * (done + 1))
            raise RuntimeError("CUDA error: uncorrectable ECC error")
        return super().loss(rows)


class Bigram(nn.Embedding):
    def __init__(self, vocabulary_size):
        super().__init__(vocabulary_size, vocabulary_size)

    def forward(self, tokens):
        return super().forward(tokens).cumsum(1)
