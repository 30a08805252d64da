"""The norm in whole numbers, and the update's rounding, do not depend on where a tensor is cut."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from raytrain.config.optimizers import OptimizerSettings
from raytrain.engine.distributed.group import Group
from raytrain.engine.sharding.norms import gradient_norms
from raytrain.engine.sharding.shards import ModelShards
from raytrain.optim.optimizer import Optimizer
from raytrain.optim.schedules import Span
from raytrain.rng import CPU
from raytrain.tasks.modules import TaskModules
from tests.support.oddities import Fit
from tests.support.ranks import call_on

SHAPES = [(1,), (2, 7), (301, 3), (5, 4, 3), ()]
SCALES = [0, 1e-20, 1e-6, 1, 3e4, 1e30]


def gradients(scale):
    generator = torch.Generator().manual_seed(0)
    return [scale * torch.randn(shape, generator=generator) ** 3 for shape in SHAPES]


def norms_on_this_rank(scales):
    model = nn.ParameterList(torch.zeros(shape) for shape in SHAPES)
    shards = ModelShards(TaskModules(Fit(model)), Group(CPU))
    norms = []
    for scale in scales:
        for parameter, gradient in zip(model, gradients(scale), strict=True):
            parameter.grad = gradient[shards.rows(parameter)] if parameter in shards else gradient
        norms.append(gradient_norms(shards, list(model)).tolist())
    return norms


def test_the_norms_are_right_and_the_same_on_any_ranks():
    scales = [*SCALES, torch.nan]
    (expected,) = call_on(1, partial(norms_on_this_rank, scales))
    assert call_on(3, partial(norms_on_this_rank, scales)) == [expected] * 3
    for scale, norms in zip(SCALES, expected, strict=False):
        assert norms == pytest.approx([float(each.double().norm()) for each in gradients(scale)], rel=1e-6, abs=0)
    assert expected[-1] == [torch.inf] * len(SHAPES)


@pytest.mark.parametrize("kind", ["sgd", "momentum", "adam", "adamw", "rmsprop"])
@given(size=st.integers(2, 200), cut=st.floats(0, 1), seed=st.integers(0, 9))
def test_an_update_rounds_alike_at_every_position(kind, size, cut, seed):
    values = torch.randn(4, size, generator=torch.Generator().manual_seed(seed))

    def trained(columns):
        parameter = nn.Parameter(values[0, columns].clone())
        settings = OptimizerSettings.kinds()[kind](kind=kind, lr=0.1, weight_decay=0.1, clip=1)
        optimizer = Optimizer(settings, {"weight": parameter}, Span(3, 3))
        optimizer.update_rows(lambda _: torch.tensor([7.0], dtype=torch.float64))
        for gradient in values[1:, columns]:
            parameter.grad = gradient.clone()
            optimizer.step(1, torch.tensor(3.0))
        return parameter.detach()

    first = round(cut * size)
    assert torch.cat([trained(slice(first)), trained(slice(first, None))]).equal(trained(slice(None)))
