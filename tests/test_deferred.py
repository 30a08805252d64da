"""Deferred tensors give what real ones would."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from raytrain import deferred
from raytrain.deferred import DeferredTensor, DeferringMode, computed
from tests.support.finetuning import FAMILIES

STEPS = [
    lambda tensor: tensor.normal_(),
    lambda tensor: tensor[1].zero_() * 0 + tensor,
    lambda tensor: tensor.t().uniform_().t(),
    lambda tensor: tensor[:, 2:].mul_(3)[:, :1] + tensor,
    lambda tensor: tensor.copy_(torch.arange(8.0)),
    lambda tensor: tensor.clone(),
    lambda tensor: tensor.bfloat16().float(),
    lambda tensor: tensor.div_(1 + tensor.norm()),
    lambda tensor: torch.cat([tensor[3:], tensor[:3]]),
    lambda tensor: nn.init.trunc_normal_(tensor),
    lambda tensor: nn.init.orthogonal_(tensor),
    lambda tensor: copy.deepcopy(tensor),
    lambda tensor: tensor.add_(torch.randn(6, 8)),
]


@pytest.fixture(autouse=True)
def small_tensors_are_deferred(monkeypatch):
    monkeypatch.setattr(deferred, "SMALLEST", 32)


def built(build, defers):
    torch.manual_seed(0)
    with DeferringMode() if defers else torch.device("cpu"):
        result = build()
    return result, torch.rand(())


@given(st.lists(st.sampled_from(STEPS), max_size=6), st.integers(0, 6), st.integers(0, 6))
def test_any_steps_give_the_same_rows_and_move_the_generator_alike(steps, start, stop):
    def history():
        tensors = [torch.randn(6, 8)]
        for step in steps:
            tensors.append(step(tensors[-1]))
        return tensors

    ours, next_draw = built(history, True)
    real, expected_draw = built(history, False)
    assert isinstance(ours[0], DeferredTensor)
    assert next_draw == expected_draw
    for tensor, expected in zip(ours, real, strict=True):
        assert computed(tensor, slice(start, stop)).equal(expected[start:stop])


def of_family(family):
    import transformers

    config = transformers.CONFIG_MAPPING[family](**FAMILIES[family], vocab_size=50, pad_token_id=0)
    return lambda: transformers.AutoModel.from_config(config)


@pytest.mark.parametrize("family", ["torch", "llama", "gpt2", "mixtral", "bert", "t5"])
def test_a_model_is_built_without_memory_and_with_the_same_weights(family):
    def layers():
        return nn.ModuleList([nn.Transformer(16, 2, 2, 1, 32), nn.Embedding(9, 8, 2), nn.Conv2d(3, 8, 3), nn.GRU(8, 8)])

    build = layers if family == "torch" else of_family(family)
    model, next_draw = built(build, True)
    real, expected_draw = built(build, False)
    assert all(isinstance(each, DeferredTensor) for each in model.parameters() if each.numel() >= 32)
    assert next_draw == expected_draw
    values = {name: computed(tensor) for name, tensor in model.state_dict().items()}
    torch.testing.assert_close(values, dict(real.state_dict()), rtol=0, atol=0)
