"""Users' models under sharding: what works beyond a stack of blocks, and what is refused by name before step 1."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import raytrain
from raytrain import Loss
from raytrain.runs.folder import RunFolder
from raytrain.storage.location import Location
from tests.support import oddities
from tests.support.images import IMAGES
from tests.support.oddities import Fit, Plain, config_of
from tests.support.ranks import call_on
from tests.support.runs import LSTM, TRANSFORMER, refusal, stored, train

SHARDED = "train.shard_model=true"


class Stack(Plain):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4)) for _ in range(3))

    def bend(self, hidden):
        for block in self.blocks:
            hidden = block(hidden)
        return hidden


class Looped(Stack):
    """It runs its blocks twice, and writes into their results, which are views."""

    def bend(self, hidden):
        for block in (*self.blocks, *self.blocks):
            hidden = block(hidden[None]).relu_()[0] + hidden
        return hidden


class TiedAcrossBlocks(Stack):
    def __init__(self):
        super().__init__()
        self.blocks[2][0].weight = self.blocks[0][0].weight
        self.blocks[1][2].bias = self.body.bias
        self.scale = nn.Parameter(torch.ones(()))
        self.blocks[1][0].unused = nn.Linear(2, 2)

    def bend(self, hidden):
        return self.scale * super().bend(hidden)


class FilledByNumpy(Plain):
    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(4, 5000)
        self.wide.weight.detach().numpy()[:] = 0.1

    def bend(self, hidden):
        return self.wide(hidden)[:, :4]


class WholeExperts(oddities.Experts):
    _no_split_modules = ()


class Teaching(Fit):
    """Its teacher follows the model, and is gathered as that is."""

    def __init__(self, model):
        super().__init__(model)
        self.teacher = copy.deepcopy(model).requires_grad_(False)

    def distance(self, outputs, targets):
        return super().distance(outputs, targets + self.teacher(torch.ones(4)))

    def after_step(self, step):
        for theirs, ours in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
            theirs.lerp_(ours, 0.5)


class ReadsBlocks(Stack):
    def bend(self, hidden):
        return super().bend(hidden) @ self.blocks[0][0].weight[:4]


class Penalized(Fit):
    def loss(self, rows):
        inputs = torch.randn(len(rows[0]), 4, requires_grad=True)
        (slopes,) = torch.autograd.grad(self.model(inputs).sum(), inputs, create_graph=True)
        return Loss(slopes.square().sum(), len(inputs))


class Normalizing(Fit):
    def after_step(self, step):
        self.model.body.weight /= self.model.body.weight.norm()


class InHalf(Plain):
    def __init__(self):
        super().__init__()
        self.bfloat16()


WORKING = [(Looped, Fit), (TiedAcrossBlocks, Fit), (FilledByNumpy, Fit), (WholeExperts, Fit), (Stack, Teaching)]


def train_all(*overrides):
    for model, task in WORKING:
        train(SHARDED, f"run.dir={model.__name__}", *overrides, config=config_of(model, task), quiet=True)


def test_these_resize_to_the_same_bits_and_train_as_whole_models_do():
    call_on(3, partial(train_all, "train.steps=2", "cluster.launcher=torchrun"))
    call_on(2, partial(train_all, "cluster.launcher=torchrun"))
    for model, task in WORKING:
        run = model.__name__
        unbroken = train(SHARDED, f"run.dir=unbroken-{run}", config=config_of(model, task))
        assert raytrain.status(run).weights_sha256 == unbroken.weights_sha256, run
        train(f"run.dir=whole-{run}", config=config_of(model, task))
        torch.testing.assert_close(stored(run=run), stored(run=f"whole-{run}"), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "task", "cause"),
    [
        (oddities.Checkpointed, oddities.TwoParts, "a task with 2 phases"),
        (oddities.Fourier, Fit, "cannot train single, which is complex64"),
        (oddities.OddBuffers, Fit, "the buffer corner, which is a view of a weight"),
        (InHalf, Fit, "cannot train body.weight, which is bfloat16"),
        (oddities.Rescaled, Fit, "weights that are written while the model runs"),
        (oddities.MomentumEncoder, Fit, "weights that are written while the model runs"),
        (oddities.Experts, Fit, "slices that run different blocks"),
        (ReadsBlocks, Fit, "a block's weights being used outside of that block's forward"),
        (Stack, Penalized, "a task that takes gradients by itself"),
        (Plain, Normalizing, "a task whose after_step needs a weight as a whole"),
    ],
)
def test_what_it_cannot_take_is_refused_before_step_1(model, task, cause):
    with pytest.raises(raytrain.InputError, match=f"train.shard_model .*{cause}"):
        train(SHARDED, config=config_of(model, task))
    assert not RunFolder(Location.of("run")).checkpoints.folders()


@pytest.mark.usefixtures("corpus", "images")
@pytest.mark.parametrize(
    ("config", "settings", "cause"),
    [
        (LSTM, {**TRANSFORMER, "optimizer.kind": "muon"}, "optimizer.kind=muon"),
        (LSTM, {"optimizer": {"kind": "torch.optim:Adagrad"}}, "optimizer.kind=torch.optim:Adagrad"),
        (LSTM, {"train.compile": "reduce-overhead"}, "train.compile=reduce-overhead"),
        (IMAGES, {"task.kind": "adversarial", "task.attack.epsilon": 0.1}, "an attack"),
        (IMAGES, {"task.kind": "gan"}, "a task with 2 phases"),
    ],
)
def test_settings_that_it_cannot_take_are_refused_before_anything_is_written(config, settings, cause):
    assert f"train.shard_model cannot take {cause}" in refusal(SHARDED, settings, config=config)
