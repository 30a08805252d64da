"""Each feature works on a sharded model: to the same bits on any workers, and as on a whole model but for rounding."""

import contextlib
from functools import partial

import pytest
import torch

import raytrain
from raytrain import deferred
from tests.support import oddities
from tests.support.finetuning import CHAT, DPO, SEQ2SEQ, TEXTS, write_files, write_model
from tests.support.images import IMAGES, write_images
from tests.support.oddities import config_of
from tests.support.ranks import call_on, require_same_bits
from tests.support.runs import LLAMA, LSTM, TRANSFORMER, curve, entries, stored, warnings, write_corpus

STEPS = 5
FULL = {"model.lora": False}
MODELS = ["ExtraState", "RotaryCache", "MemoryBank", "Lazy", "SparseEmbedding", "Parametrized"]
MODELS += ["Checkpointed"]


def pretrained(family, config=CHAT, **changes):
    tokenizer = {"model.name": f"hub-{family}"}
    return config, {**tokenizer, **changes}


BUILT_IN = {
    "lstm": (LSTM, {}),
    "tied": (LSTM, TRANSFORMER),
    "llama": (LSTM, LLAMA),
    "averaged": (LSTM, {**TRANSFORMER, "optimizer.average": {"kind": "moving", "decay": 0.5}}),
    "recomputed": (LSTM, {**LLAMA, "train.activation_checkpointing": True}),
    "frozen": (LSTM, {**TRANSFORMER, "optimizer.freeze": {"include": ["blocks.0"], "until_step": 4}}),
    "bf16": (LSTM, {**LLAMA, "train.precision": "bf16"}),
    "fp16": (LSTM, {**TRANSFORMER, "train.precision": "fp16"}),
    "adapted": (LSTM, {**LLAMA, "model.lora.rank": 2}),
    "rmsprop": (LSTM, {**LLAMA, "optimizer.kind": "rmsprop", "optimizer.eps": 1e-3, "train.micro_batch_size": 1}),
    "resnet": (IMAGES, {"model": {"kind": "resnet", "layers": 8, "width": 4}}),
}
PRETRAINED = {
    "chat-lora": pretrained("llama"),
    "chat": pretrained("llama", **FULL, **{"train.activation_checkpointing": True}),
    "gpt2": pretrained("gpt2", **FULL),
    "experts": pretrained("mixtral", **FULL),
    "dpo-lora": pretrained("llama", DPO),
    "dpo": pretrained("llama", DPO, **FULL),
    "bert": pretrained("bert", TEXTS),
    "t5": pretrained("t5", TEXTS, **SEQ2SEQ),
}
OWN = {model: (config_of(getattr(oddities, model), oddities.Fit), {}) for model in MODELS}
OWN |= {
    task: (config_of(oddities.Plain, getattr(oddities, task)), {})
    for task in ("LearntLoss", "Baseline", "Thawing", "Ignoring")
}
CASES = BUILT_IN | PRETRAINED | OWN


def train(case, run, *overrides):
    config, settings = CASES[case]
    fixed = {"train.steps": STEPS, "train.shard_model": True, "optimizer.schedule": {"kind": "constant"}}
    return raytrain.train(config, settings, fixed, f"run.dir={run}", *overrides, quiet=True)


def train_all(steps):
    deferred.SMALLEST = 32
    for case in CASES:
        train(case, case, f"train.steps={steps}", "cluster.launcher=torchrun")


@pytest.fixture(scope="module")
def resized(tmp_path_factory):
    """A folder in which every case has trained on three workers, and then on two."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("resized"))
        patch.setenv("RAYTRAIN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        write_corpus(folder)
        write_files()
        write_images()
        for family in ("llama", "gpt2", "mixtral", "bert", "t5"):
            write_model(family, f"hub-{family}")
        call_on(3, partial(train_all, 3))
        call_on(2, partial(train_all, STEPS))
    return folder


def test_a_compiled_model_resizes_to_the_same_bits(corpus):
    settings = {**LLAMA, "train.shard_model": True, "train.compile": True, "train.precision": "bf16"}
    require_same_bits(settings, "train.steps=8", "model.layers=1", kill_after=5)
    assert warnings() == ""


def test_half_precision_keeps_no_copy_of_the_whole_model_and_changes_no_bit_by_that(corpus, monkeypatch):
    settings = [{**LLAMA, "model.hidden": 128, "model.layers": 8}, "train.shard_model=true", "train.precision=bf16"]
    settings += ["train.steps=2", "train.micro_batch_size=1", "train.batch_size=2"]
    memory = raytrain.check(LSTM, *settings, steps=0)["memory"]
    assert memory["activations"] < memory["weights"] / 3
    ours = raytrain.train(LSTM, *settings)
    monkeypatch.setattr("raytrain.engine.step.slices.casts_repeated", contextlib.nullcontext)
    assert raytrain.train(LSTM, *settings, "run.dir=plain").weights_sha256 == ours.weights_sha256


def samples(run):
    return [entry.text for entry in entries(run) if entry.kind == "sample" and entry.step == STEPS]


@pytest.mark.parametrize("case", CASES)
def test_a_resized_run_has_the_bits_of_an_unbroken_one_and_the_weights_of_a_whole_one(case, resized, monkeypatch):
    monkeypatch.chdir(resized)
    unbroken = train(case, f"unbroken-{case}")
    assert raytrain.status(case).weights_sha256 == unbroken.weights_sha256 is not None
    assert curve("train/loss", case) == curve("train/loss", f"unbroken-{case}")
    assert curve("valid/loss", f"unbroken-{case}").items() <= curve("valid/loss", case).items()
    assert samples(case) == samples(f"unbroken-{case}")

    train(case, f"whole-{case}", "train.shard_model=false")
    tolerance = 2e-2 if case in ("bf16", "fp16") else 1e-4
    assert curve("train/loss", case) == pytest.approx(curve("train/loss", f"whole-{case}"), rel=tolerance)
    if case not in ("bf16", "fp16"):
        torch.testing.assert_close(stored(run=case), stored(run=f"whole-{case}"), rtol=1e-3, atol=2e-3)
