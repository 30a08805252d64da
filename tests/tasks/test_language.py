import math
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from raytrain.config.loading import load_config
from raytrain.data.text.tokenizers.counted import CharacterTokenizer
from raytrain.engine.building import build_task
from raytrain.tasks import cross_entropy as chunks
from raytrain.tasks.cross_entropy import Head, argmax, cross_entropy
from raytrain.tasks.task import Slice
from tests.support.finetuning import FAMILIES, write_model
from tests.support.runs import LSTM

CLASSES = 40_000


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    classes=st.sampled_from([65, 512, 513, 639, 10_000]),
    peak=st.sampled_from([9.0, math.inf, math.nan]),
    places=st.lists(st.integers(-130, 130), max_size=4),
)
def test_the_likeliest_token_is_the_one_that_argmax_finds_among_ties_too(classes, peak, places):
    logits = torch.randn(4, classes, generator=torch.Generator().manual_seed(0))
    logits[1] = logits[1].round()
    logits[2] = -math.inf
    logits[1:, [place % classes for place in places]] = peak
    assert argmax(logits).equal(logits.argmax(1))


@given(
    tokens=st.integers(1, 20),
    bias=st.booleans(),
    frozen=st.booleans(),
    wrapped=st.booleans(),
    ignored=st.lists(st.integers(0, 19)),
    padding=st.sampled_from([0, 3]),
)
def test_the_loss_in_chunks_and_its_gradients_are_torchs(tokens, bias, frozen, wrapped, ignored, padding):
    torch.manual_seed(tokens)
    layer = nn.Linear(5, 11, bias).requires_grad_(not frozen)
    features = torch.randn(tokens, 5, requires_grad=True)
    targets = torch.randint(11, (tokens,))
    targets[[place % tokens for place in ignored]] = -100
    inputs = [features, *(parameter for parameter in layer.parameters() if not frozen)]
    expected = F.cross_entropy(layer(features), targets, reduction="sum")
    with patch.multiple(chunks, _MIN_CHUNK_TOKENS=4, _CPU_CHUNK_LOGITS=1, tile_padding=lambda _: padding):
        total, correct = cross_entropy(features, targets, Head(nn.Sequential(layer) if wrapped else layer, 11))
    assert correct == (layer(features).argmax(1) == targets).sum()
    actual = total, torch.autograd.grad(3 * total, inputs)
    torch.testing.assert_close(actual, (expected, torch.autograd.grad(3 * expected, inputs)), rtol=1e-4, atol=1e-5)


class LargestLogits(TorchDispatchMode):
    """Finds the most tokens that any one tensor has fp32 logits for."""

    tokens = 0

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if torch.is_tensor(result) and result.dtype == torch.float32 and result.shape[-1:] == (CLASSES,):
            self.tokens = max(self.tokens, result.numel() // CLASSES)
        return result


@pytest.mark.usefixtures("corpus")
@pytest.mark.parametrize("model", ["lstm", "awd_lstm", "transformer", "llama", "gemma3_text", "mixtral"])
def test_no_tensor_holds_the_logits_of_a_whole_slice(model):
    settings = {"model": {"kind": model, "hidden": 8}, "task.activation_penalty": float(model == "awd_lstm")}
    if model in FAMILIES:
        write_model(model, vocab_size=CLASSES)
        settings = {"model": {"kind": "huggingface", "name": "tiny"}}
    elif model == "awd_lstm":
        settings["model"]["embedding"] = 8
    schema = CharacterTokenizer(["\n", *map(chr, range(256, 255 + CLASSES))])
    task = build_task(load_config(LSTM, [settings, "task.window=100"]), schema, torch.device("cpu"))
    tokens = torch.randint(CLASSES, (5, 100))
    with LargestLogits() as largest:
        task.loss(Slice({"inputs": tokens, "targets": tokens})).total.backward()
    assert largest.tokens == 128
