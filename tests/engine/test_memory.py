"""`check` knows what a worker needs without allocating the model, and `micro_batch_size: auto` goes by that."""

import json
import resource
from functools import partial
from pathlib import Path

import pytest
import torch

import raytrain
from raytrain.engine.loop import Loop
from raytrain.engine.memory import auto_slices, needs
from raytrain.engine.memory.hollow import Meter
from tests.support import oddities
from tests.support.finetuning import CHAT, DPO, SEQ2SEQ, TEXTS, write_model
from tests.support.images import IMAGES
from tests.support.oddities import config_of
from tests.support.ranks import call_on, finish_on
from tests.support.registry import combinations
from tests.support.runs import LSTM, cli, refusal, stored, train, warnings

pytestmark = pytest.mark.usefixtures("corpus", "images", "sequences")
LLAMA = {"model": {"kind": "llama", "hidden": 64, "layers": 3, "kv_heads": 2}, "task.window": 48}
LLAMA |= {"train.batch_size": 12, "train.micro_batch_size": 12, "train.steps": 3}
HUGE = {**LLAMA, "model": {"kind": "llama", "hidden": 1024, "layers": 12}, "task.window": 64}
HUGE |= {"cluster": {"launcher": "ray", "workers": 4, "gpus_per_worker": 1}, "train.micro_batch_size": 3}


def sizes(*overrides, config=LSTM, **options):
    return raytrain.check(config, *overrides, steps=0, quiet=True, **options)


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (LSTM, LLAMA),
        (LSTM, {**LLAMA, "train.activation_checkpointing": True}),
        (LSTM, {**LLAMA, "train.precision": "bf16", "model.lora": True}),
        (LSTM, {**LLAMA, "model": {"kind": "transformer", "hidden": 64, "dropout": 0.1}}),
        (IMAGES, {"model.kind": "resnet", "train.micro_batch_size": 10, "train.steps": 3}),
    ],
)
def test_the_activations_are_what_a_real_step_takes(config, settings, monkeypatch):
    step = Loop.step
    peaks = []

    def metered(loop):
        with Meter() as meter:
            step(loop)
        peaks.append(meter.peak)

    monkeypatch.setattr(Loop, "step", metered)
    train(settings, config=config)
    memory = sizes(settings, config=config)["memory"]
    assert 0.95 * memory["activations"] < peaks[1] < 1.05 * (memory["activations"] + memory["gradients"])


@pytest.mark.parametrize(("optimizer", "copies"), [("sgd", 0), ("momentum", 1), ("adamw", 2)])
def test_the_state_is_what_a_checkpoint_holds(optimizer, copies):
    train(LLAMA, {"optimizer.kind": optimizer})
    weights = sum(tensor.nbytes for tensor in stored().values())
    report = sizes(LLAMA, {"optimizer.kind": optimizer})
    assert (report["parameters"], report["checkpoint_bytes"]) == (weights / 4, (1 + copies) * weights)
    memory = report["memory"]
    assert (memory["weights"], memory["gradients"], memory["optimizer"]) == (weights, weights, copies * weights)
    sharded = sizes(
        LLAMA, {"optimizer.kind": optimizer}, "train.shard_model=true", "cluster={launcher: ray, workers: 4}"
    )
    assert (sharded["memory"]["weights"], sharded["memory"]["optimizer"]) == (weights / 4, copies * weights / 4)


@pytest.mark.parametrize(("config", "settings"), list(combinations()))
def test_every_built_in_task_runs_on_hollow_tensors(config, settings):
    assert sizes(settings, config=config)["memory"]["activations"] > 0


@pytest.mark.parametrize(
    ("family", "config", "settings"),
    [("llama", CHAT, {}), ("mixtral", CHAT, {}), ("gpt2", DPO, {}), ("bert", TEXTS, {}), ("t5", TEXTS, SEQ2SEQ)],
)
def test_so_do_models_from_transformers(family, config, settings):
    write_model(family)
    assert sizes(settings, config=config)["memory"]["activations"] > 0


@pytest.mark.parametrize("model", ["ExtraState", "RotaryCache", "Lazy", "Parametrized", "Checkpointed", "Experts"])
def test_so_do_users_models(model):
    assert sizes(config=config_of(getattr(oddities, model), oddities.Fit))["memory"]["activations"] > 0


def check_of_a_large_model():
    """Also returns how many more bytes that takes than a small model's."""
    sizes(LLAMA)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    report = raytrain.check(LSTM, HUGE, "train.shard_model=true", quiet=True)
    return report, 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)


def test_a_large_model_is_not_allocated_and_the_advice_fits():
    ((report, added),) = call_on(1, check_of_a_large_model)
    assert (report["losses"], report["device_bytes"], report["sound"]) == ([], None, True)
    assert report["parameters"] > 150e6
    whole = sizes(HUGE, memory=3)
    assert (whole["sound"], whole["memory_advice"]) == (False, "It fits with train.shard_model=true.")
    assert report["memory_bytes"] < 3e9 < whole["memory_bytes"]
    assert added < report["parameters"] * 4 / 5


@pytest.mark.parametrize(
    ("settings", "share", "advice"),
    [
        ({}, 0.7, "It fits with train.micro_batch_size=6."),
        ({"train.micro_batch_size": 1, "task.window": 400}, 0.8, "It fits with train.activation_checkpointing=true."),
        ({"optimizer.kind": "muon"}, 0.01, "Use model.lora=true, a smaller model, or a larger device."),
    ],
)
def test_the_advice_names_the_cheapest_change(settings, share, advice, monkeypatch):
    monkeypatch.setattr(needs, "_GPU_OVERHEAD", 0)
    settings = [LLAMA, "cluster.gpus_per_worker=1", "train.precision=fp32", "train.batch_size=12", settings]
    settings += ["train.batch_size=1"] * ("task.window" in settings[-1])
    gigabytes = share * sizes(*settings)["memory_bytes"] / 0.9e9
    assert advice in sizes(*settings, memory=gigabytes)["memory_advice"]


def test_the_command_prints_each_part_and_ends_with_1_if_they_do_not_fit():
    Path("job.yaml").write_text(json.dumps(LSTM))
    result = cli("check", "job.yaml", "--memory", 0.1, "--steps", 0)
    assert result.returncode == 1
    for text in ("weights", "gradients", "optimizer", "activations", "NO, not in 100 MB", "never allocated"):
        assert text in result.stdout


def with_capacity(capacity, rank=0):
    auto_slices.capacity_of = lambda *_: capacity


def recorded_slices():
    return [json.loads(path.read_text())["slice_size"] for path in sorted(Path("run/attempts").glob("*/attempt.json"))]


@pytest.mark.parametrize("is_sharded", [False, True])
def test_auto_takes_the_largest_slice_that_fits_and_keeps_it(is_sharded):
    settings = [LLAMA, {"train.shard_model": is_sharded}]
    room = sizes(*settings, "cluster={launcher: ray, workers: 2}", "train.micro_batch_size=4")["memory_bytes"] / 0.9
    finish_on(2, *settings, "train.micro_batch_size=auto", setup=partial(with_capacity, room))
    resumed = train(*settings, "train.micro_batch_size=auto", "train.steps=5")
    assert recorded_slices() == [3, 3]  # Slices of 4 would leave one worker idle in the second round.
    unbroken = train(*settings, "train.micro_batch_size=3", "train.steps=5", "run.dir=unbroken")
    assert (resumed.weights_sha256, warnings()) == (unbroken.weights_sha256, "")
    assert raytrain.eval("run", split="valid", checkpoint="latest")["loss"] == pytest.approx(
        resumed.metrics["valid/loss"]
    )


def test_auto_shares_out_a_batch_that_fits():
    finish_on(3, LLAMA, "train.micro_batch_size=auto")
    assert recorded_slices() == [4]


def test_auto_says_what_would_fit_if_one_row_does_not(monkeypatch):
    monkeypatch.setattr(auto_slices, "capacity_of", lambda *_: 1e6)
    with pytest.raises(raytrain.InputError, match="not even one row fits a worker's 0.001 GB. Neither smaller"):
        train("train.micro_batch_size=auto")


class Asserting(oddities.Plain):
    def bend(self, hidden):
        assert torch.any(hidden != 0)
        return hidden


def test_auto_warns_if_it_cannot_size_a_task():
    train("train.micro_batch_size=auto", config=config_of(Asserting, oddities.Fit))
    assert "cannot size this task's activations" in warnings()


@pytest.mark.parametrize("value", ["0", "most", "1.5"])
def test_a_slice_is_a_count_or_auto(value):
    assert "train.micro_batch_size should be auto, or a whole number" in refusal(f"train.micro_batch_size={value}")


@pytest.mark.usefixtures("corpus")
def test_a_forks_trained_parameters_are_those_of_its_first_step():
    freeze = {"optimizer.freeze": {"include": "embedding", "until_step": 2}}
    new = raytrain.check(LSTM, freeze, steps=0)
    assert new["trained_parameters"] < new["parameters"]
    train(freeze, "train.steps=3")
    fork = raytrain.check(LSTM, freeze, "run.dir=fork", "init={source: run, fork: true}", steps=0)
    assert fork["trained_parameters"] == fork["parameters"]
