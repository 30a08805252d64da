import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from raytrain.tasks.language import argmax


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
