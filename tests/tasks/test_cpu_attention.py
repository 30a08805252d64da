import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raytrain.tasks import packing
from raytrain.tasks.cpu_attention import causal_attention


def plain_attention(query, key, value, scale):
    key, value = (tensor.repeat_interleave(len(query) // len(key), 0) for tensor in (key, value))
    future = torch.ones(query.shape[1], query.shape[1]).triu(1).bool()
    return ((query @ key.mT * scale).masked_fill(future, -torch.inf).softmax(2) @ value).transpose(0, 1)


@given(st.integers(2, 200), st.integers(1, 3), st.integers(1, 3), st.sampled_from([8, 16]), st.booleans())
def test_the_output_and_the_gradients_are_those_of_plain_attention(tokens, groups, heads, value_width, is_wide):
    torch.manual_seed(0)
    shapes = [(groups * heads, tokens, 16), (groups, tokens, 16), (groups, tokens, value_width)]
    query, key, value = (torch.randn(shape).bfloat16().requires_grad_() for shape in shapes)
    upstream = torch.randn(tokens, groups * heads, value_width).bfloat16()
    with torch.autocast("cpu", torch.bfloat16, enabled=is_wide):
        ours = causal_attention(query.float() if is_wide else query, key, value, 0.3)
    theirs = plain_attention(query.double(), key.double(), value.double(), 0.3)
    results = ([output, *torch.autograd.grad(output, (query, key, value), upstream)] for output in (ours, theirs))
    for actual, expected in zip(*results, strict=True):
        assert (actual.double() - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("options", [{}, {"scaling": 1.0}, {"dropout": 0.5}, {"is_causal": False}], ids=str)
def test_packed_attention_in_bf16_follows_the_models_options(options):
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    inputs = [torch.nn.Module(), *torch.randn(3, 1, 2, 70, 8).bfloat16(), None]
    torch.manual_seed(0)
    expected, _ = sdpa_attention_forward(*inputs, **options)
    torch.manual_seed(0)
    actual, _ = packing._attend(*inputs, document_lengths=[70], **options)
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.02)
