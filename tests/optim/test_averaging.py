"""The average of every kind of tensor that a model may hold, against the formula and through a save."""

import math

import pytest
import torch
from torch import nn

from raytrain.config.optimizers import MovingAverageSettings
from raytrain.optim.averaging import MovingAverage
from tests.optim.pairs import drawn, saved

SHARES = [0.16, 0.16, 0.16, 0.16, 0.16, 0.2]
"""Those of six steps, at a decay of 0.8."""
MASK = torch.tensor([0, -math.inf, math.inf, math.nan, 0.1])


class Menagerie(nn.Module):
    """Holds one of each kind of state, and `move` changes it as a training step would."""

    def __init__(self):
        super().__init__()
        self.narrow = nn.Parameter(drawn(50).bfloat16())
        self.complex = nn.Parameter(drawn(50, dtype=torch.complex64))
        self.columns = nn.Parameter(drawn(8, 20)[:, :9])
        self.transposed = nn.Parameter(drawn(8, 9).T)
        self.tied = self.transposed
        self.frozen = nn.Parameter(drawn(50), requires_grad=False)
        self.frozen_narrow = nn.Parameter(drawn(50).half(), requires_grad=False)
        self.frozen_mask = nn.Parameter(MASK.clone(), requires_grad=False)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3, bias=False))
        self.register_buffer("mask", MASK.clone())
        self.register_buffer("replaced", drawn(3))
        self.register_buffer("minimum", torch.tensor(math.inf))
        self.register_buffer("growing", torch.zeros(0))
        self.register_buffer("late", None)
        self.register_buffer("sparse", torch.eye(3).to_sparse())
        self.register_buffer("view", self.columns.detach()[0])
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("cache", drawn(3), persistent=False)

    def get_extra_state(self):
        return {"note": "not a tensor"}

    @torch.no_grad()
    def move(self, step):
        for parameter in self.parameters():
            if parameter.requires_grad:
                parameter.copy_(drawn(*parameter.shape, dtype=parameter.dtype, seed=step))
        self.replaced = drawn(3, seed=step)
        self.growing = drawn(step + 1, seed=step)
        self.count += 1
        if step >= 2:
            self.minimum.fill_(7)
            self.late = torch.ones(2)


def average_of(model, module=None, decay=0.8):
    return MovingAverage(MovingAverageSettings(decay=decay), model, module or model)


def averaged(resumes=False):
    """The average after six steps, and the model's tensors after each."""
    model = Menagerie()
    average = average_of(model)
    history = []
    for step in range(6):
        model.move(step)
        average.update(step)
        history.append({name: value.clone() for name, value in model.state_dict().items() if torch.is_tensor(value)})
        if resumes:
            state = saved(average)
            average = average_of(model)
            average.load_state_dict(state)
    return average, history


def test_what_changes_is_averaged_and_the_rest_equals_the_models():
    average, history = averaged()
    weights = average.state_dict()["tensors"]
    assert history[-1].keys() - weights.keys() == {"sparse", "count"}
    assert weights.keys() <= history[-1].keys()
    for name, weight in weights.items():
        if name.startswith("frozen") or name in ("mask", "minimum", "growing", "late"):
            torch.testing.assert_close(weight, history[-1][name], rtol=0, atol=0, equal_nan=True, check_dtype=False)
        else:
            wide = [tensors[name].to(torch.complex128) for tensors in history]
            expected = sum(share * tensor for share, tensor in zip(SHARES, wide, strict=True))
            torch.testing.assert_close(weight.to(torch.complex128), expected, rtol=0, atol=1e-6)


def test_the_average_has_the_same_bits_through_a_save_at_every_step():
    torch.testing.assert_close(averaged(resumes=True)[0].weights, averaged()[0].weights, rtol=0, atol=0, equal_nan=True)


def test_the_average_of_narrow_weights_follows_steps_too_small_for_their_type():
    layer = nn.Linear(1, 1, bias=False).bfloat16()
    average = average_of(layer, decay=0.999)
    average.load_state_dict({"values": {"count": 1000}, "tensors": {"weight": torch.ones(1, 1).bfloat16()}})
    nn.init.constant_(layer.weight, 2)
    for step in range(100):
        average.update(step)
    assert average.weights["weight"].item() == pytest.approx(2 - 0.999**100, rel=1e-5)


def test_a_buffer_that_has_changed_shape_since_the_update_is_left_to_the_model():
    model = Menagerie()
    average = average_of(model)
    average.update(0)
    model.growing = torch.ones(5)
    model.replaced = None
    assert average.weights.keys() & {"growing", "replaced", "mask"} == {"mask"}


def test_only_what_the_module_has_in_the_model_is_averaged():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1, bias=False))
    average = average_of(model, nn.ModuleList([model[1], nn.Linear(1, 1)]))
    average.update(0)
    assert list(average.state_dict()["tensors"]) == ["1.weight"]
