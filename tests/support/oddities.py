"""Users' models and tasks with each kind of state that torch allows. The tasks draw their own inputs."""

import collections
import copy

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from raytrain import Loss, Phase, Task

STEPS = 5
SLICES = 4


def config_of(model, task):
    """Names the classes, since a run that is handed a class checks it in a new process, which takes seconds."""
    return {
        "run": {"dir": "run"},
        "data": {"kind": f"{__name__}:rows_of", "train": {"samples": 12}, "valid": {"samples": 12}},
        "model": f"{model.__module__}:{model.__name__}",
        "task": f"{task.__module__}:{task.__name__}",
        "optimizer": {"kind": "momentum", "lr": 0.1, "weight_decay": 0 if model is SparseEmbedding else 0.1},
        "train": {"steps": STEPS, "batch_size": 12, "micro_batch_size": 12 // SLICES},
        "eval": {"every_steps": 2},
        "log": {"every_steps": 1},
        "cluster": {"launcher": "local", "gpus_per_worker": 0},
        "tracking": {"uri": "none"},
    }


def rows_of(samples=10):
    return torch.utils.data.TensorDataset(torch.arange(samples))


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 4)
        self.head = nn.Linear(4, 3)

    def forward(self, inputs):
        return self.head(self.bend(self.body(inputs)).tanh())

    def bend(self, hidden):
        return hidden


class Fit(Task):
    def loss(self, rows):
        inputs = torch.randn(len(rows[0]), 4)
        return Loss.mean(self.distance(self.model(inputs), inputs[:, :3].sin()), len(inputs))

    def distance(self, outputs, targets):
        return F.mse_loss(outputs, targets)


class ExtraState(Plain):
    """Its forward pass changes extra state of many types."""

    def __init__(self):
        super().__init__()
        self.state = {"calls": 0, "recent": collections.deque(maxlen=2), "mean": torch.zeros(4), "bias": np.zeros(4)}

    def bend(self, hidden):
        state = self.state
        if self.training:
            state["calls"] += 1
            state["recent"].append(hidden.mean().item())
            state["mean"].lerp_(hidden.detach().mean(0), 0.5)
            state["bias"] = state["bias"] + 0.1
        return hidden / (1 + state["calls"]) - state["mean"] + sum(state["recent"]) + float(state["bias"][0])

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


class RotaryCache(Plain):
    """An attribute says how long the cache is, and some slices, in evaluation too, need a longer one."""

    def __init__(self):
        super().__init__()
        self.cached = 0

    def bend(self, hidden):
        length = int(torch.randint(4, 40, ()))
        if length > self.cached:
            self.cached = length
            self.register_buffer("cosines", torch.arange(length).cos(), persistent=False)
        return hidden * self.cosines[length - 4 : length]


class MemoryBank(Plain):
    """One buffer grows, one starts as None and is rebound, and one is resized in place."""

    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.zeros(1, 4))
        self.register_buffer("center", None)
        self.register_buffer("lowest", torch.empty(0))

    def bend(self, hidden):
        seen = hidden.detach()
        self.bank = torch.cat([self.bank, seen[:1]])
        self.center = seen.mean(0) if self.center is None else 0.5 * self.center + seen.mean(0)
        self.lowest.resize_(len(self.lowest) + 1)[-1] = seen.min()
        return hidden + self.bank.mean(0) - self.center + self.lowest.mean()


class OddBuffers(Plain):
    """Its buffers are sparse, expanded, views, infinite, complex, and not persistent."""

    def __init__(self):
        super().__init__()
        self.register_buffer("graph", torch.eye(4).roll(1, 0).to_sparse())
        self.register_buffer("rows", torch.eye(4).to_sparse_csr())
        self.register_buffer("ones", torch.ones(1).expand(4))
        self.register_buffer("corner", self.head.weight.detach()[0], persistent=False)
        self.register_buffer("totals", torch.zeros(2, 4), persistent=False)
        self.register_buffer("first_total", self.totals[0], persistent=False)
        self.register_buffer("mask", torch.tensor([0, 0, 0, -torch.inf]))
        self.register_buffer("turn", torch.ones(4, dtype=torch.complex128))

    def bend(self, hidden):
        self.first_total.add_(hidden.detach().mean(0))
        self.turn.mul_(0.6 + 0.8j)
        mixed = (self.graph @ hidden.T).T + self.rows.to_dense()[0] + self.corner.clone() * self.ones
        return (mixed + self.mask).softmax(1) + self.totals.mean(0) + self.turn.real.float()

    def __deepcopy__(self, memo):
        twin = OddBuffers()
        twin.ones = twin.ones.contiguous()
        twin.load_state_dict(self.state_dict())
        twin.totals.copy_(self.totals)
        return twin


class Lazy(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.Tanh(), nn.LazyLinear(3))


class SparseEmbedding(Plain):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(30, 4, sparse=True)

    def bend(self, hidden):
        return hidden + self.table(torch.randint(30, (len(hidden),)))


class Fourier(Plain):
    def __init__(self):
        super().__init__()
        self.single = nn.Parameter(torch.randn(3, dtype=torch.complex64))
        self.twice = nn.Parameter(torch.randn(3, dtype=torch.complex128))

    def bend(self, hidden):
        return torch.fft.irfft(torch.fft.rfft(hidden) * self.single * self.twice).float()


class Parametrized(Plain):
    def __init__(self):
        super().__init__()
        parametrizations.spectral_norm(self.body)
        parametrizations.weight_norm(self.head)
        self.turn = parametrizations.orthogonal(nn.Linear(4, 4))

    def bend(self, hidden):
        return self.turn(hidden)


class Checkpointed(Plain):
    """It runs one layer again under each kind of checkpoint."""

    def bend(self, hidden):
        return checkpoint(self.body, checkpoint(self.body, hidden, use_reentrant=True), use_reentrant=False)


class Experts(Plain):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(7))

    def bend(self, hidden):
        return self.experts[torch.randint(6, ())](hidden)


class MomentumEncoder(Plain):
    """Its forward pass writes parameters, as MoCo's does."""

    def __init__(self):
        super().__init__()
        self.key = copy.deepcopy(self.body).requires_grad_(False)

    def bend(self, hidden):
        if self.training:
            self.key.weight.data = 0.5 * self.key.weight.data + 0.5 * self.body.weight.data
            self.key.bias.data.lerp_(hidden.detach().mean(0), 0.5)
        return self.key(hidden)


class Rescaled(Plain):
    """It sets a bias from its first input, as ActNorm does, and rescales a weight for inference, as RWKV does."""

    def __init__(self):
        super().__init__()
        self.is_rescaled = False

    @torch.no_grad()
    def adapt(self, hidden):
        if not hasattr(self, "initialized"):
            self.initialized = True
            self.head.bias.data.copy_(hidden.mean(0)[:3])
        if self.is_rescaled == self.training:
            self.is_rescaled = not self.training
            self.head.weight.mul_(2 if self.training else 0.5)

    def bend(self, hidden):
        self.adapt(hidden)
        return hidden


class LearntLoss(Fit):
    """It holds a module, a parameter, a bare tensor in a dict, and a teacher that must not train."""

    def __init__(self, model):
        super().__init__(model)
        self.projection = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        self.log_variance = nn.Parameter(torch.zeros(()))
        self.weights = {"scale": torch.ones(3, requires_grad=True)}
        self.teacher = nn.Linear(3, 3).eval()

    def distance(self, outputs, targets):
        error = F.mse_loss(self.teacher(self.projection(outputs)) * self.weights["scale"], targets)
        return error * (-self.log_variance).exp() + self.log_variance

    def own_parameters(self):
        return [*self.projection.parameters(), self.log_variance, self.weights["scale"]]


class Baseline(Fit):
    """Its state changes both in the loss and after each step."""

    def __init__(self, model):
        super().__init__(model)
        self.baseline = torch.zeros(())
        self.weight = 1.0

    def distance(self, outputs, targets):
        self.baseline = 0.5 * self.baseline + outputs.detach().mean()
        return self.weight * F.mse_loss(outputs - self.baseline, targets)

    def after_step(self, step):
        self.weight *= 0.8

    def state_dict(self):
        return {"baseline": self.baseline, "weight": self.weight}


class Thawing(Fit):
    """Its own code thaws a layer that was built frozen."""

    def __init__(self, model):
        super().__init__(model)
        model.body.requires_grad_(False)

    def after_step(self, step):
        if step == 2:
            self.model.body.requires_grad_(True)


class Ignoring(Fit):
    """Half of its slices have no row that counts, and so a mean of 0 / 0."""

    def loss(self, rows):
        inputs = torch.randn(len(rows[0]), 4)
        counted = torch.full((len(inputs),), float(torch.rand(()) < 0.5))
        errors = (self.model(inputs) - inputs[:, :3]).square().sum(1)
        return Loss.mean((errors * counted).sum() / counted.sum(), counted.sum())


class TwoParts(Fit):
    def phases(self):
        return [Phase("body", self.model.body, self.loss), Phase("head", self.model.head, self.loss)]
