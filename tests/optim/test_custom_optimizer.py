"""Users' optimizers against a plain loop, through a save at every step, and those that are refused."""

from functools import partial

import pytest
import torch
from torch import nn, optim

from raytrain import InputError
from raytrain.config.section import SettingError
from tests.optim.pairs import built, dense_gradient, drawn, ours, plain, require_as_plain


class Particular(optim.Optimizer):
    """It keeps a master copy, a mask, a word and a list in its group, and a count for all parameters together."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "sizes": []})

    @torch.no_grad()
    def step(self):
        self.state["steps"] = self.state.get("steps", 0) + 1
        for group in self.param_groups:
            group["sizes"] = [*group["sizes"], 0.5]
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state.update(master=parameter.float().clone(), masks=[parameter.grad > 0], direction="down")
                rate = group["lr"] * sum(group["sizes"]) / self.state["steps"] ** 2
                sign = {"down": -1}[state["direction"]]
                state["master"] += sign * rate * parameter.grad.where(state["masks"][0], 0)
                parameter.copy_(state["master"])


class Hypergradient(optim.Optimizer):
    """It adapts its rate by the product of two gradients, of which it keeps the last without copying it."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                if state:
                    group["lr"] += 0.002 * (parameter.grad * state["last"]).sum().item()
                state["last"] = parameter.grad
                parameter -= group["lr"] * parameter.grad


class SharpnessAware(optim.SGD):
    def step(self, closure=None):
        assert closure is not None
        closure()
        super().step()


def with_copies(params, lr):
    return optim.SGD([parameter.detach().clone() for parameter in params], lr)


def matrices(dtype=torch.float32):
    return {"first": drawn(8, 9).to(dtype), "second": drawn(9, 8).to(dtype)}


def settings_of(kind, **args):
    return {"kind": f"{kind.__module__}:{kind.__name__}", "lr": 0.1, "args": args}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "args"),
    [
        (optim.Adafactor, {}),
        (optim.Muon, {}),
        (optim.NAdam, {}),
        (optim.ASGD, {}),
        (optim.Rprop, {}),
        (optim.Adam, {"foreach": True, "amsgrad": True}),
        (optim.AdamW, {"fused": True}),
        (Particular, {}),
        (Hypergradient, {}),
    ],
)
def test_a_users_optimizer_takes_the_plain_loops_steps(kind, args, dtype):
    make = partial(matrices, dtype)
    require_as_plain(settings_of(kind, **args), plain(partial(kind, lr=0.1, **args), make), make, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "args"), [(optim.SparseAdam, {}), (optim.Adagrad, {}), (optim.SGD, {"momentum": 0.9})]
)
def test_a_users_optimizer_gets_sparse_gradients(kind, args):
    def gradient_of(name, parameter, step):
        gradient = dense_gradient(name, parameter, step)
        gradient[step::2] = 0
        return gradient.to_sparse(1)

    expected = plain(partial(kind, lr=0.1, **args), matrices, gradient_of)
    require_as_plain(settings_of(kind, **args), expected, matrices, gradient_of)


def test_a_gradient_that_the_optimizer_keeps_outlasts_the_reuse_of_its_memory():
    weight = nn.Parameter(drawn(8, 9))
    optimizer = built(settings_of(Hypergradient), {"weight": weight})
    bucket = torch.empty(8, 9)
    for step in range(4):
        weight.grad = bucket.copy_(dense_gradient("weight", weight, step))
        optimizer.step(1.0, torch.tensor(1.0))
    assert weight.equal(plain(partial(Hypergradient, lr=0.1), lambda: {"weight": drawn(8, 9)})["weight"])


@pytest.mark.parametrize("kind", [optim.Adagrad, optim.NAdam])
def test_a_parameter_that_was_built_frozen_trains_once_it_has_a_gradient(kind):
    def make():
        return {"late": nn.Parameter(drawn(5), requires_grad=False), **matrices()}

    def gradient_of(name, parameter, step):
        return None if name == "late" and step < 2 else dense_gradient(name, parameter, step)

    def factory(parameters):
        return kind([{"params": parameters[:1]}, {"params": parameters[1:], "weight_decay": 0.2}], 0.1)

    settings = {**settings_of(kind), "weight_decay": 0.2, "decay": "matrices"}
    require_as_plain(settings, plain(factory, make, gradient_of), make, gradient_of)


def test_a_frozen_parameter_is_not_shown_to_an_optimizer_that_would_refuse_it():
    def make():
        return {"bias": nn.Parameter(drawn(5), requires_grad=False), **matrices()}

    def gradient_of(name, parameter, step):
        return None if name == "bias" else dense_gradient(name, parameter, step)

    expected = {"bias": drawn(5), **plain(partial(optim.Muon, lr=0.1), matrices)}
    require_as_plain(settings_of(optim.Muon), expected, make, gradient_of)


@pytest.mark.parametrize(
    ("kind", "error", "message"),
    [
        (optim.LBFGS, SettingError, "LBFGS, whose step needs a closure"),
        (SharpnessAware, InputError, "SharpnessAware, whose step needs a closure"),
        (with_copies, SettingError, "hold tensors that it was not given"),
        (optim.SparseAdam, RuntimeError, "does not support dense gradients"),
    ],
)
def test_an_optimizer_that_cannot_work_is_refused_for_its_true_reason(kind, error, message):
    with pytest.raises(error, match=message):
        ours(settings_of(kind), matrices, steps=1)
