"""`train.compile` really compiles, and keeps the promise. All processes share inductor's cache on disk."""

from unittest import mock

import pytest
import torch

from tests.support.probes import Layers, probe
from tests.support.ranks import KillAfter, train_on
from tests.support.runs import curve, stored, train

# An epoch of 13 rows has batches in slices of 2, 2 and 1 rows, and then one in slices of 2 and 1.
SLICES = {"train.batch_size": 5, "train.micro_batch_size": 2}


@pytest.fixture(autouse=True)
def _nothing_compiled_yet():
    torch.compiler.reset()


def test_a_compiled_run_that_is_killed_and_resized_ends_with_the_same_bits():
    config = probe("Introspection", "Layers", samples=13)
    settings = {**SLICES, "model.args.dropout": 0.3, "train.compile": True, "checkpoint.every_steps": 2}
    unbroken = train(settings, "run.dir=unbroken", config=config)
    compiled_shares = list(curve("train/compiled", "unbroken").values())
    assert compiled_shares[:3] == pytest.approx([4 / 5, 4 / 5, 2 / 3])  # Short slices stay eager.

    assert train_on(2, settings, config=config, setup=KillAfter(3)) == [None, None]
    torch.compiler.reset()  # Like a new process, it compiles again, and begins at the epoch's short batch.
    resumed = train(settings, config=config)
    assert (resumed.attempts, resumed.weights_sha256) == (2, unbroken.weights_sha256)
    assert curve("train/loss") == curve("train/loss", "unbroken")
    assert stored().keys() == Layers().state_dict().keys()


def test_a_compile_mode_reaches_torch_and_trains_as_eager_does_within_one_run():
    config = probe("Introspection", "Layers", samples=13)
    train(SLICES, "run.dir=eager", "train.steps=6", config=config)
    train(SLICES, "train.steps=2", config=config)
    with mock.patch("torch.compile", wraps=torch.compile) as compile_spy:
        train(SLICES, "train.steps=4", "train.compile=reduce-overhead", config=config)
    train(SLICES, "train.steps=6", config=config)
    assert {call.kwargs["mode"] for call in compile_spy.call_args_list} == {"reduce-overhead"}
    assert [step for step, share in curve("train/compiled").items() if share] == [3, 4]
    for file in ("model.safetensors", "optimizer.safetensors"):
        torch.testing.assert_close(stored(file), stored(file, "eager"), rtol=1e-4, atol=1e-5)
