"""The parallel scan, beside a loop over time."""

import torch
from hypothesis import example, given
from hypothesis import strategies as st

from raytrain.models.scan import linear_recurrence


def in_a_loop(keep, update, state):
    states = []
    for time in range(keep.shape[1]):
        state = keep[:, time] * state + update[:, time]
        states.append(state)
    return torch.stack(states, 1)


def inputs_of(steps):
    generator = torch.Generator().manual_seed(steps)
    keep, update = torch.rand(2, 2, steps, 3, dtype=torch.float64, generator=generator)
    keep[0, steps // 2] = 0  # A gate that has closed, by which nothing could be divided.
    first = torch.randn(2, 3, dtype=torch.float64, generator=generator)
    return [tensor.requires_grad_() for tensor in (keep, update, first)]


@given(st.integers(1, 140))
@example(1)
@example(2)
@example(64)
def test_its_states_and_gradients_are_those_of_a_loop(steps):
    inputs = inputs_of(steps)
    states = linear_recurrence(*inputs)
    expected = in_a_loop(*inputs)
    torch.testing.assert_close(states, expected)
    gradients = [torch.autograd.grad(each.sin().sum(), inputs) for each in (states, expected)]
    torch.testing.assert_close(*gradients)
    with torch.no_grad():
        assert linear_recurrence(*inputs).equal(states)


def test_it_can_be_differentiated_twice():
    assert torch.autograd.gradgradcheck(linear_recurrence, inputs_of(7))
