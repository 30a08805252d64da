import pytest
import torch
from torch.nn import functional as F

from raytrain.models import kernels


@pytest.mark.parametrize("bias", [True, False])
def test_a_large_product_has_the_values_and_two_derivatives_of_torchs(bias, monkeypatch):
    monkeypatch.setattr(kernels, "_mkl_is_slow", torch.backends.mkldnn.is_available)
    monkeypatch.setattr(kernels, "_LARGE_PRODUCT", 1)
    torch.manual_seed(0)
    layer = kernels.Linear(7, 13, bias)
    inputs = torch.randn(5, 3, 7, requires_grad=True)
    results = []
    leaves = [inputs, *layer.parameters()]
    for function in (layer, lambda rows: F.linear(rows, layer.weight, layer.bias)):
        loss = function(inputs.transpose(0, 1)).tanh().square().sum()
        first = torch.autograd.grad(loss, leaves, retain_graph=True)
        (gradient,) = torch.autograd.grad(loss, inputs, create_graph=True)
        results.append([loss, first, torch.autograd.grad(gradient.square().sum(), leaves)])
    torch.testing.assert_close(*results)


def test_argmax_gives_the_first_of_equals():
    logits = torch.tensor([[0.0, 0, 0], [1, 3, 3], [-1, -2, 0]], requires_grad=True)
    assert kernels.argmax(logits).tolist() == logits.argmax(1).tolist() == [0, 1, 2]
