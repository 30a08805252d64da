"""Batch normalisation in a slice of one row, and in a run of several workers."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from raytrain import InputError
from raytrain.engine.step.single_row import require_independent_slices, single_row_batch_norm


def normalised(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4, **options), nn.Tanh())
    nn.init.normal_(model[1].bias)
    model(torch.randn(8, 3))
    return model


def outcome(model, run):
    """The outputs, the gradients and the running statistics after one pass."""
    outputs = run(model)
    outputs.square().sum().backward()
    return outputs, [weight.grad for weight in model.parameters()], model[1].running_mean, model[1].running_var


@pytest.mark.parametrize(
    "call", [nn.Module.__call__, partial(checkpoint, use_reentrant=False), partial(checkpoint, use_reentrant=True)]
)
def test_one_value_per_channel_is_normalised_as_in_evaluation(call):
    row = torch.ones(1, 3, requires_grad=True)
    with single_row_batch_norm():
        ours = outcome(normalised(), lambda model: call(model, row))
    torch.testing.assert_close(ours, outcome(normalised().eval(), lambda model: model(row)), rtol=0, atol=0)
    with pytest.raises(ValueError, match="more than 1 value"):
        normalised()(row)


def test_a_later_call_on_more_values_is_unchanged_and_spoils_no_gradient():
    row = torch.ones(1, 3)
    many = torch.arange(12.0).view(4, 3)
    with single_row_batch_norm():
        ours = outcome(normalised(), lambda model: torch.cat([model(row), model(many)]))

    def plain(model):
        frozen = copy.deepcopy(model[1], {id(weight): weight for weight in model.parameters()}).eval()
        return torch.cat([frozen(model[0](row)).tanh(), model(many)])

    torch.testing.assert_close(ours, outcome(normalised(), plain))


def test_without_running_statistics_one_value_gives_the_bias():
    model = normalised(track_running_stats=False)
    with single_row_batch_norm():
        outputs, gradients, *_ = outcome(model, lambda model: model(torch.ones(1, 3)))
    torch.testing.assert_close(outputs[0], model[1].bias.tanh(), rtol=0, atol=1e-4)
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_sync_batch_norm_is_refused_only_where_it_would_exchange_statistics():
    model = nn.SyncBatchNorm.convert_sync_batchnorm(normalised())
    with pytest.raises(InputError, match=r"model's 1 is a SyncBatchNorm.*Use BatchNorm1d"):
        require_independent_slices(model, 2)
    require_independent_slices(model, 1)
    require_independent_slices(model.eval(), 2)
