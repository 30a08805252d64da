"""`train.activation_checkpointing` changes no gradient and no state, whatever a block keeps."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from raytrain.engine.step.activation_checkpointing import recompute_blocks


class Block(nn.Module):
    """Its output is scaled by some state, which each pass also changes."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.2))
        self.register_buffer("kept", torch.ones(2))

    def forward(self, x, cache):
        return (self.layer(x) * self.scale(x.detach(), cache)).tanh()

    def scale(self, x, cache):
        self.kept = self.kept + x.mean()
        return self.kept.sum()


class StartsAsNone(Block):
    def __init__(self):
        super().__init__()
        self.kept = None

    def scale(self, x, cache):
        self.kept = x.mean() if self.kept is None else self.kept + 1
        return self.kept


class Grows(Block):
    length = 2

    def scale(self, x, cache):
        self.length += 1
        self.register_buffer("kept", torch.cat([self.kept, x[0, :1]]))
        return self.kept.view(self.length).sum()


class Viewed(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("first", self.kept[:1])

    def scale(self, x, cache):
        self.kept += 1
        return self.first.clone()


class Extra(Block):
    def __init__(self):
        super().__init__()
        self.seen = {"passes": 0}

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen.update(state)

    def scale(self, x, cache):
        self.seen["passes"] += 1
        return self.seen["passes"]


class Caches(Block):
    def scale(self, x, cache):
        cache.keys.append(x.mean())
        return sum(cache.keys)


class Lazy(Block):
    def __init__(self):
        super().__init__()
        self.layer = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.Dropout(0.2))


class Checkpoints(Block):
    reentrant = False

    def forward(self, x, cache):
        return checkpoint(self.layer, x, use_reentrant=self.reentrant).tanh()


class ChecksReentrantly(Checkpoints):
    reentrant = True


def trained(kind, recompute, call=nn.Module.__call__):
    torch.manual_seed(0)
    model = nn.ModuleList([kind(), kind()])
    if recompute:
        assert recompute_blocks(model) == 2
    for _ in range(3):
        x = torch.randn(4, 3, requires_grad=True)
        cache = SimpleNamespace(keys=[])
        for block in model:
            x = call(block, x, cache)
        x.square().sum().backward()
    return [weight.grad for weight in model.parameters()], model.state_dict(), cache.keys


@pytest.mark.parametrize(
    "kind", [Block, StartsAsNone, Grows, Viewed, Extra, Caches, Lazy, Checkpoints, ChecksReentrantly]
)
def test_a_block_is_recomputed_from_the_state_that_it_began_with(kind):
    torch.testing.assert_close(trained(kind, True), trained(kind, False), rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_inside_the_models_own_checkpoint_keeps_its_gradients(reentrant):
    def call(*arguments):
        return checkpoint(*arguments, use_reentrant=reentrant)

    ours, *_ = trained(Checkpoints, True, call)
    theirs, *_ = trained(Checkpoints, False, call)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
