"""The precision and the determinism that a GPU gets, checked without one."""

import pytest
import torch

import raytrain
from raytrain.config.loading import load_config
from raytrain.engine.runtime import Runtime
from raytrain.errors import InputError
from tests.support.oddities import Fit, Plain, config_of
from tests.support.runs import warnings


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


def test_training_is_exact_by_default_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    assert Runtime.of(load_config("demo", []), torch.device("cuda")).exact


class Scattering(Plain):
    """On a CPU, `put_` is among the few operations without a deterministic kernel."""

    def bend(self, hidden):
        return hidden + torch.zeros(4).put_(torch.tensor([1]), torch.ones(1))


def test_an_operation_without_a_deterministic_kernel_trains_with_one_warning_unless_exact_is_set():
    config = config_of(Scattering, Fit)
    trained = raytrain.train(config, "run.dir=run")
    assert warnings().count("torch has no deterministic kernel for put_") == 1
    assert trained.weights_sha256 == raytrain.train(config, "run.dir=again").weights_sha256
    assert not torch.are_deterministic_algorithms_enabled()
    with pytest.raises(raytrain.TrainingError, match="put_ does not have a deterministic"):
        raytrain.train(config, "run.dir=strict", "train.exact=true")
