"""Users' own models and tasks that show from inside a run what an option has done."""

import itertools

import torch
from torch import nn
from torch.nn import functional as F

from raytrain import Loss, Phase, Task
from tests.support.toys import toy


def probe(task, model, samples=20, **task_args):
    """A config for a task and a model of this file. An epoch has 5 steps, and nothing is validated."""
    config = toy(task, samples=samples, **task_args)
    config["task"]["kind"] = f"{__name__}:{task}"
    config["model"]["kind"] = f"{__name__}:{model}"
    config["eval"] = {"splits": []}
    return config


def draw_like(model, seed):
    """A random tensor for each parameter, by name, that depends on the seed alone."""
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(parameter.shape, generator=generator) for name, parameter in model.named_parameters()}


class Layers(nn.Module):
    """An embedding, two hidden layers and an output, which start from the same weights in and outside a run."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(20, 4)
        self.tall = nn.Linear(4, 16)
        self.wide = nn.Linear(16, 4, bias=False)
        self.output = nn.Linear(4, 2, bias=False)
        self.dropout = dropout
        self.load_state_dict({name: weight / 2 for name, weight in draw_like(self, seed=-1).items()})

    def forward(self, numbers):
        hidden = self.tall(self.embedding(numbers.long())).tanh()
        return self.output(self.wide(F.dropout(hidden, self.dropout, self.training)))


class OddParameters(nn.Module):
    """Has a sparse embedding, a mask, and parameters that are narrow, complex, full of gaps, or never used."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 4, sparse=True)
        self.narrow = nn.Parameter(torch.randn(4, 4).bfloat16())
        self.columns = nn.Parameter(torch.randn(4, 8)[:, :4])
        self.complex = nn.Parameter(torch.randn(4, dtype=torch.complex128))
        self.spare = nn.Parameter(torch.ones(3))
        self.register_buffer("mask", torch.tensor([0, 0, 0, -torch.inf]))

    def forward(self, numbers):
        hidden = self.embedding(numbers.long()) @ self.narrow.float() @ self.columns
        return ((hidden * self.complex).abs() + self.mask).softmax(-1)


class KnownGradients(Task):
    """The gradient of step n is `draw_like(model, n)`, so that a plain loop can take the same steps."""

    def loss(self, rows):
        gradients = draw_like(self.model, rows.step)
        return Loss(sum((parameter * gradients[name]).sum() for name, parameter in self.model.named_parameters()), 1)


class TwoPhases(KnownGradients):
    """Each hidden layer is updated in a phase of its own."""

    def phases(self):
        return [Phase("tall", self.model.tall, self.loss), Phase("wide", self.model.wide, self.loss)]


class KnownScores(KnownGradients):
    """The validation after step n has the loss `losses[n - 1]`, and the negative of that as its `gain`."""

    metrics = {"loss": "min", "gain": "min"}

    def __init__(self, model, losses):
        super().__init__(model)
        self.losses = losses
        self.step = 0

    def after_step(self, step):
        self.step = step

    def evaluate(self, rows):
        loss = torch.tensor(float(self.losses[self.step - 1]))
        return Loss(loss, 1, {"gain": -loss})


class Introspection(Task):
    """It shrinks the model's outputs, and reports for what share of the rows each of torch's switches was on."""

    def __init__(self, model, weight=1.0):
        super().__init__(model)
        self.weight = weight

    def loss(self, rows):
        outputs = self.model(rows["tokens"])
        count = len(outputs)
        switches = {
            "compiled": torch.compiler.is_compiling(),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "bf16": outputs.dtype == torch.bfloat16,
            "fp16": outputs.dtype == torch.float16,
        }
        terms = {name: count if is_on else 0 for name, is_on in switches.items()}
        return Loss(self.weight * outputs.float().square().sum(), count, {**terms, "slice_rows": count * count})


class SliceGradients(Task):
    """On one worker, slice n of each batch gives `gradients[n]` to every weight of the output layer."""

    def __init__(self, model, gradients):
        super().__init__(model)
        self.gradients = itertools.cycle(gradients)

    def loss(self, rows):
        return Loss(next(self.gradients) * self.model.output.weight.sum(), 1)


class ColumnMean(Task):
    """It reports the mean of one column over the rows that it trains on."""

    def __init__(self, model, column):
        super().__init__(model)
        self.column = column

    def loss(self, rows):
        values = rows[self.column]
        return Loss(self.model.output.weight.sum(), len(values), {"mean": values.sum()})


class TokenCounter(nn.Embedding):
    """A language model that counts in the buffer `seen` how often it has trained on each token."""

    def __init__(self, vocabulary_size, recurrent):
        super().__init__(vocabulary_size, vocabulary_size)
        self.recurrent = recurrent
        self.register_buffer("seen", torch.zeros(vocabulary_size))

    def forward(self, tokens, state=None):
        if self.training:
            self.seen += tokens.flatten().bincount(minlength=len(self.seen))
        logits = super().forward(tokens)
        return (logits, None) if self.recurrent else logits
