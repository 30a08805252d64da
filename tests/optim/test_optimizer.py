"""The optimizer's updates against the formulas, and its state through a save and a load."""

import pytest
import torch

from raytrain import InputError
from raytrain.config.optimizers import OptimizerSettings
from raytrain.optim.optimizer import Optimizer
from raytrain.optim.schedules import Span


def stepped(steps, **values):
    torch.manual_seed(0)
    layer = torch.nn.Linear(3, 2)
    optimizer = Optimizer(OptimizerSettings.model_validate(values), dict(layer.named_parameters()), Span(10))
    for _ in range(steps):
        layer.zero_grad()
        layer(torch.randn(4, 3)).square().sum().backward()
        optimizer.step(1.0, torch.tensor(1.0))
    return layer, optimizer


@pytest.mark.parametrize("kind", ["sgd", "momentum", "nesterov", "adam", "adamw"])
def test_updates_follow_the_textbook(kind):
    chosen = {"kind": "sgd", "nesterov": True} if kind == "nesterov" else {"kind": kind}
    layer, _ = stepped(3, **chosen, lr=0.1, weight_decay=0.2, decay="matrices", clip=0.5)
    plain, _ = stepped(0)
    moments = {name: (0, 0) for name, _ in plain.named_parameters()}
    for step in (1, 2, 3):
        plain.zero_grad()
        plain(torch.randn(4, 3)).square().sum().backward()
        norm = sum(parameter.grad.square().sum() for parameter in plain.parameters()).sqrt()
        for name, parameter in plain.named_parameters():
            decay = 0.2 * parameter.data if name == "weight" else 0
            gradient = parameter.grad * min(1, 0.5 / norm)
            if kind != "adamw":
                gradient += decay
            first, second = moments[name]
            first = 0.9 * first + gradient
            second = 0.999 * second + 0.001 * gradient**2
            moments[name] = first, second
            adam = 0.1 * first / (1 - 0.9**step) / ((second / (1 - 0.999**step)).sqrt() + 1e-8)
            plain_steps = {"sgd": gradient, "momentum": first, "nesterov": gradient + 0.9 * first}
            parameter.data -= 0.1 * {**plain_steps, "adam": adam, "adamw": adam + decay}[kind]
    torch.testing.assert_close(layer.state_dict(), plain.state_dict())


def test_loaded_state_equals_saved_state():
    _, trained = stepped(5, kind="adamw", decay="matrices", weight_decay=0.1)
    saved = trained.state_dict()
    _, fresh = stepped(0, kind="adamw")
    fresh.load_state_dict(saved)
    torch.testing.assert_close(fresh.state_dict(), saved, rtol=0, atol=0)
    expected = {f"{name}/{key}" for name in ("weight", "bias") for key in ("step", "exp_avg", "exp_avg_sq")}
    assert set(saved["tensors"]) == expected


def test_a_missing_or_unused_key_is_an_error():
    _, optimizer = stepped(1, kind="adamw")
    saved = optimizer.state_dict()["tensors"]
    with pytest.raises(InputError, match="lacks bias/exp_avg,"):
        optimizer.load_state_dict({"tensors": {key: value for key, value in saved.items() if key != "bias/exp_avg"}})
    with pytest.raises(InputError, match="has an unused gone/step"):
        optimizer.load_state_dict({"tensors": {**saved, "gone/step": torch.zeros(())}})


@pytest.mark.parametrize("kind", ["momentum", "adam"])
def test_the_state_of_a_channels_last_kernel_comes_back_in_its_place(kind):
    results = []
    for reloads in (False, True):
        torch.manual_seed(0)
        layer = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        optimizer = Optimizer(OptimizerSettings.model_validate({"kind": kind}), dict(layer.named_parameters()), Span(2))
        for _ in range(2):
            layer.zero_grad()
            layer(torch.randn(2, 3, 4, 4)).square().sum().backward()
            optimizer.step(1.0, torch.tensor(1.0))
            if reloads:
                tensors = optimizer.state_dict()["tensors"]
                optimizer.load_state_dict({"tensors": {key: value.contiguous() for key, value in tensors.items()}})
        results.append(layer.weight)
    assert torch.equal(*results)
