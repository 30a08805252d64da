"""The precision that a GPU gets, checked without one."""

import pytest
import torch

from raytrain.config.loading import load_config
from raytrain.engine.runtime import Runtime
from raytrain.errors import InputError


@pytest.mark.parametrize(
    ("has_bf16", "asked", "training", "used"),
    [
        (True, "auto", True, "bf16"),
        (False, "auto", True, "fp32"),
        (True, "bf16", False, "bf16"),
        (False, "bf16", False, "fp32"),
        (False, "fp16", False, "fp16"),
    ],
)
def test_the_precision_follows_what_the_gpu_has(monkeypatch, has_bf16, asked, training, used):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    config = load_config("demo", [f"train.precision={asked}"])
    assert Runtime.of(config, torch.device("cuda"), training).precision == used


def test_training_in_bf16_is_refused_on_a_gpu_that_lacks_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    with pytest.raises(InputError, match="Use fp16 or auto"):
        Runtime.of(load_config("demo", ["train.precision=bf16"]), torch.device("cuda"))
