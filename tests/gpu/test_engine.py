"""Exact resume and the GPU options of the engine, on CUDA."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import raytrain
from raytrain.config.loading import load_config
from raytrain.data.text.tokenizers.counted import CharacterTokenizer
from raytrain.engine.building import build_task
from raytrain.engine.loop import Loop
from raytrain.engine.runtime import Runtime
from raytrain.models.linear import Linear
from raytrain.tasks.cross_entropy import Head, cross_entropy
from tests.support.finetuning import CHAT, TEXTS, write_model
from tests.support.gpus import NEEDS_CUDA
from tests.support.images import IMAGES
from tests.support.oddities import Fit, Plain, config_of
from tests.support.ranks import KillAfter, finish_on, train_on
from tests.support.runs import LLAMA, LSTM, TRANSFORMER, curve, entries, train, warnings

pytestmark = [
    *NEEDS_CUDA,
    pytest.mark.usefixtures("corpus", "images"),
]
ON_GPU = {"cluster.gpus_per_worker": 1, "train.exact": True, "checkpoint.every_steps": 7}
RESNET = {"model.kind": "resnet", "model.layers": 8, "optimizer.kind": "momentum", "train.steps": 30}
CASES = [
    (LSTM, {}),
    (LSTM, TRANSFORMER),
    (LSTM, {**TRANSFORMER, "train.precision": "fp16"}),
    (LSTM, {**TRANSFORMER, "train.activation_checkpointing": True, "train.shard_optimizer": True}),
    (IMAGES, {**RESNET, "optimizer.lr": 0.05, "task.flip": True, "train.precision": "tf32"}),
]
SHARDED = [
    (config, {**settings, "train.shard_model": True})
    for config, settings in [
        *CASES[1:],
        (LSTM, {**LLAMA, "optimizer.average": {"kind": "moving"}}),
        (LSTM, {**LLAMA, "train.compile": True}),
        (IMAGES, {**RESNET, "optimizer.lr": 0.05, "task.class_weights": "balanced"}),
    ]
]


@pytest.mark.parametrize(("config", "settings"), CASES + SHARDED)
def test_a_killed_run_ends_with_the_same_bits_on_two_ranks(config, settings):
    """On a machine with one GPU they share it, over gloo."""
    unbroken = train(ON_GPU, settings, "run.dir=unbroken", config=config)
    assert curve("train/loss", "unbroken")[30] < curve("train/loss", "unbroken")[1]
    train_on(1, ON_GPU, settings, config=config, setup=KillAfter(17))
    assert finish_on(2, ON_GPU, settings, config=config).weights_sha256 == unbroken.weights_sha256


@pytest.mark.parametrize(("config", "settings"), CASES[:3] + CASES[4:])
def test_an_ordinary_step_does_not_wait_for_the_gpu(config, settings, monkeypatch):
    step = Loop.step

    def watched(loop):
        torch.cuda.set_sync_debug_mode("error" if 2 <= loop.progress.step < 5 else "default")
        try:
            step(loop)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Loop, "step", watched)
    assert train(settings, "cluster.gpus_per_worker=1", "train.steps=6", "log.every_steps=6", config=config).step == 6


class Pooled(Plain):
    def bend(self, hidden):
        return F.adaptive_avg_pool2d(hidden.repeat(1, 4).view(-1, 1, 4, 4), 2).flatten(1)


class FitOnGpu(Fit):
    def loss(self, rows):
        with rows[0].device:
            return super().loss(rows)


def test_by_default_an_operation_without_a_deterministic_kernel_trains_with_one_warning():
    assert train("cluster.gpus_per_worker=1", config=config_of(Pooled, FitOnGpu)).state == "finished"
    assert warnings().count("no deterministic kernel for adaptive_avg_pool2d_backward") == 1


def test_the_graphs_of_torch_compile_train_as_eager_does():
    settings = {**TRANSFORMER, "cluster.gpus_per_worker": 1, "model.dropout": 0, "train.micro_batch_size": 4}
    train(settings, "run.dir=eager", "train.steps=8")
    train(settings, "train.compile=reduce-overhead", "train.steps=8")
    assert curve("train/loss") == pytest.approx(curve("train/loss", "eager"), rel=0.05)


def test_the_memory_cap_holds_and_names_what_to_lower():
    with pytest.raises(raytrain.TrainingError, match="ran out of memory.*train.micro_batch_size"):
        train(ON_GPU, "model.hidden=2048", "cluster.gpu_memory_fraction=0.001")


def test_a_sharded_model_trains_as_a_whole_one_does():
    settings = [ON_GPU, LLAMA, "train.precision=fp32", "train.steps=8"]
    train(*settings, "run.dir=whole")
    finish_on(2, *settings, "train.shard_model=true")
    assert curve("train/loss") == pytest.approx(curve("train/loss", "whole"), rel=1e-4)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_check_knows_the_peak_of_a_run(is_sharded):
    settings = [ON_GPU, {"model": {"kind": "llama", "hidden": 2048, "layers": 8, "heads": 16}, "task.window": 128}]
    settings += [{"train.steps": 3, "train.micro_batch_size": 8, "train.shard_model": is_sharded, "optimizer.lr": 1e-4}]
    settings.append("train.cuda_graphs=false")  # They take only memory that is spare.
    expected = raytrain.check(LSTM, *settings, steps=0)["memory_bytes"]
    torch.cuda.empty_cache()
    train(*settings)
    free, total = torch.cuda.mem_get_info()
    assert total - free == pytest.approx(expected, rel=0.2)


@pytest.mark.usefixtures("sequences")
@pytest.mark.parametrize(("family", "config"), [("llama", CHAT), ("gpt2", CHAT), ("bert", TEXTS)])
def test_a_model_from_transformers_trains_in_bf16_with_fused_attention(family, config, monkeypatch):
    write_model(family)
    step = Loop.step
    calls = set()

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if "scaled_dot_product" in str(operator) or ("softmax" in str(operator) and args[0].ndim == 4):
                calls.add(("scaled_dot_product" in str(operator), args[0].dtype))
            return operator(*args, **(kwargs or {}))

    def watched(loop):
        with Noting():
            step(loop)

    monkeypatch.setattr(Loop, "step", watched)
    train("cluster.gpus_per_worker=1", "train.steps=2", config=config)
    assert calls == {(True, torch.bfloat16)}


def test_the_loss_over_a_padded_vocabulary_is_torchs():
    layer = Linear(16, 5003).cuda()
    features = torch.randn(300, 16, device="cuda", requires_grad=True)
    targets = torch.randint(5003, (300,), device="cuda")
    inputs = [features, *layer.parameters()]
    expected = F.cross_entropy(F.linear(*inputs), targets, reduction="sum")
    for function in (cross_entropy, torch.compile(cross_entropy, fullgraph=True)):
        total, _ = function(features, targets, Head(layer, 5003))
        torch.testing.assert_close(total, expected)
        gradients = [torch.autograd.grad(each, inputs, retain_graph=each is expected) for each in (total, expected)]
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["transformer", "llama"])
def test_a_compiled_transformer_has_the_eager_gradients_and_repeats_its_bits(kind):
    """At this length it gets other kernels for its embedding and, on an H100, for attention."""
    model = {"kind": kind, "hidden": 128, "heads": 2, "layers": 1, **({"kv_heads": 1} if kind == "llama" else {})}
    config = load_config(LSTM, [ON_GPU, {"model": model, "model.dropout": 0, "task.window": 512}])
    runtime = Runtime.of(config, torch.device("cuda", 0))
    with runtime.applied():
        network = build_task(config, CharacterTokenizer("\nabc"), runtime.device).model
        tokens = torch.randint(4, (2, 512), device="cuda")
        direction = torch.randn(2, 512, 128, device="cuda")

        def gradients(function):
            with runtime.autocast():
                features = function(tokens, apply_output=False)
            found = torch.autograd.grad(features, list(network.parameters()), direction, allow_unused=True)
            return [gradient for gradient in found if gradient is not None]

        compiled = torch.compile(network, fullgraph=True)
        for first, second, eager in zip(gradients(compiled), gradients(compiled), gradients(network), strict=True):
            assert first.equal(second)
            assert (first - eager).norm() < 0.02 * eager.norm()


def test_a_profile_times_the_gpu():
    train(ON_GPU, "train.profile=3")
    assert any("backward" in (entry.text or "") for entry in entries())


@pytest.mark.filterwarnings("error:.*contiguous chunk")
def test_weight_drop_trains_evaluates_and_reloads_under_cudnn():
    settings = [ON_GPU, {"model.kind": "awd_lstm", "model.embedding": 8, "eval.every_steps": 5}]
    unbroken = train(*settings, "run.dir=unbroken")
    train(*settings, "train.steps=12")
    assert train(*settings).weights_sha256 == unbroken.weights_sha256
