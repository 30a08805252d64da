"""Steps raytrain's optimizer and a plain torch one on the same gradients, and takes state through a save."""

import safetensors.torch
import torch
from torch import nn

from raytrain.config.optimizers import OptimizerSettings
from raytrain.engine.distributed.group import host_copy
from raytrain.optim.optimizer import Optimizer
from raytrain.optim.schedules import Span

ROWS = 4.0
"""raytrain's gradients are sums over this many rows."""


def drawn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def built(settings, parameters):
    return Optimizer(OptimizerSettings.model_validate(settings), parameters, Span(10))


def dense_gradient(name, parameter, step):
    return drawn(*parameter.shape, dtype=parameter.dtype, seed=step + 1)


def saved(part):
    """A state dict as it comes back from a file."""
    state = part.state_dict()
    content = safetensors.torch.save(host_copy(state.get("tensors", {})))
    return {**state, "tensors": safetensors.torch.load(content)}


def parameters_of(make):
    return {name: value if isinstance(value, nn.Parameter) else nn.Parameter(value) for name, value in make().items()}


def set_gradients(parameters, gradient_of, step, rows):
    for name, parameter in parameters.items():
        gradient = gradient_of(name, parameter, step)
        parameter.grad = None if gradient is None else gradient * rows


def ours(settings, make, gradient_of=dense_gradient, steps=4, resumes=False):
    """The parameters after some steps. With `resumes`, a new optimizer takes each step."""
    parameters = parameters_of(make)
    optimizer = built(settings, parameters)
    for step in range(steps):
        set_gradients(parameters, gradient_of, step, ROWS)
        optimizer.step(1.0, torch.tensor(ROWS, dtype=torch.float64))
        if resumes:
            state = saved(optimizer)
            optimizer = built(settings, parameters)
            optimizer.load_state_dict(state)
    return parameters


def plain(factory, make, gradient_of=dense_gradient, steps=4, clip=lambda parameters: None):
    parameters = parameters_of(make)
    optimizer = factory(list(parameters.values()))
    for step in range(steps):
        set_gradients(parameters, gradient_of, step, 1)
        clip(list(parameters.values()))
        optimizer.step()
    return parameters


def require_as_plain(settings, expected, make, gradient_of=dense_gradient, **tolerances):
    """Requires the plain loop's weights to rounding, and the same bits through a save at every step."""
    unbroken = ours(settings, make, gradient_of)
    torch.testing.assert_close(unbroken, expected, **tolerances)
    torch.testing.assert_close(ours(settings, make, gradient_of, resumes=True), unbroken, rtol=0, atol=0)
