"""What each option of `train`, `eval` and `checkpoint` does, as far as a CPU can check it."""

import gzip
import json
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode, _FlopCounterMode

import raytrain
from raytrain.engine.checkpoint.weights import TensorFile
from raytrain.engine.loop import Loop
from raytrain.engine.monitoring import reporting
from raytrain.engine.monitoring.reporting import peak_of
from raytrain.engine.step.activation_checkpointing import recompute_blocks
from raytrain.engine.step.nonfinite import LossScale
from tests.support.images import IMAGES, image_slice, image_task
from tests.support.probes import Layers, probe
from tests.support.ranks import KillAfter, finish_on, require_same_bits, train_on
from tests.support.runs import LSTM, TRANSFORMER, curve, entries, saved_steps, stored, train, warnings
from tests.support.toys import toy

pytestmark = pytest.mark.usefixtures("corpus", "images")
RESNET = {"model.kind": "resnet", "model.layers": 8, "model.width": 4, "optimizer.kind": "momentum"}
ATTACKED = {"task": {"kind": "adversarial", "attack": {"kind": "pgd", "epsilon": 0.03, "steps": 2}}}
# With it a probe's first step subtracts the mean gradient of all 20 rows.
ONE_WHOLE_STEP = {"train.batch_size": 20, "train.steps": 1, "optimizer": {"kind": "sgd", "lr": 1}}


@pytest.mark.parametrize(
    ("limit", "state", "step"),
    [({"steps": 3}, "finished", 3), ({"epochs": 2}, "finished", 10), ({"max_seconds": 1e-9}, "stopped", 0)],
)
def test_a_run_ends_at_its_limit(limit, state, step):
    status = train({"train": limit}, config=probe("KnownGradients", "Layers"))
    assert (status.state, status.step) == (state, step)


def test_a_batch_has_its_size_and_is_cut_into_slices():
    sizes = {"train.batch_size": 8, "train.micro_batch_size": 3, "train.steps": 3}
    train(sizes, config=probe("Introspection", "Layers"))
    # For each row, the size of its slice. The epoch's last batch has 4 rows.
    expected = [[3] * 6 + [2] * 2, [3] * 6 + [2] * 2, [3, 3, 3, 1]]
    assert list(curve("train/slice_rows").values()) == [sum(batch) / len(batch) for batch in expected]


class HostReads(TorchDispatchMode):
    """Counts the operations that would make the host wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.overloadpacket.__name__ in ("_local_scalar_dense", "is_nonzero", "nonzero", "item"):
            self.count += 1
        return function(*arguments, **(options or {}))


@pytest.mark.parametrize(
    ("config", "settings"),
    [(LSTM, {**TRANSFORMER, "train.precision": "fp16"}), (LSTM, {}), (IMAGES, {**RESNET, **ATTACKED})],
)
def test_an_ordinary_step_reads_nothing_back_from_the_device(config, settings, monkeypatch):
    step = Loop.step
    reads = []

    def counted(loop):
        with HostReads() as mode:
            step(loop)
        reads.append(mode.count)

    monkeypatch.setattr(Loop, "step", counted)
    short = ["train.steps=4", "log.every_steps=4", "eval.splits=[]"]
    train(settings, *short, "optimizer.average.kind=moving", config=config)
    assert reads[1:3] == [0, 0]  # The average looks for infinities once, as it begins.
    assert reads[3]  # This step logs.


@pytest.mark.parametrize("kind", ["momentum", "adamw", "rmsprop", "muon"])
def test_a_skipped_first_step_leaves_no_trace(kind):
    settings = {"optimizer.kind": kind, "optimizer.weight_decay": 0.1, "log.every_steps": 3}
    config = toy("Poisoned", epochs=[0.0])
    first = train(settings, "run.dir=first", "train.steps=0", config=config)
    assert train(settings, "train.steps=1", config=config).weights_sha256 == first.weights_sha256
    unbroken = train(settings, "run.dir=unbroken", config=config)
    assert train(settings, config=config).weights_sha256 == unbroken.weights_sha256 != first.weights_sha256
    assert (unbroken.metrics["train/skipped_updates"], stored()["passes"]) == (1, 9)
    assert "step 1 is not finite" in warnings("unbroken")


def test_a_run_skips_as_many_updates_in_a_row_as_it_is_allowed():
    config = toy("Poisoned", epochs=[0.1, 0.2])
    assert train("train.max_skipped=2", config=config).metrics["train/skipped_updates"] == 2
    with pytest.raises(raytrain.TrainingError, match="diverged: 2 gradients in a row"):
        train("train.max_skipped=1", "run.dir=strict", config=config)


@pytest.mark.parametrize(
    ("precision", "half_type"), [("auto", None), ("fp32", None), ("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_a_precision_computes_in_its_type_and_keeps_the_weights_in_fp32(precision, half_type):
    metrics = train(ONE_WHOLE_STEP, {"train.precision": precision}, config=probe("Introspection", "Layers")).metrics
    assert metrics["train/bf16"] == (precision == "bf16")
    assert metrics["train/fp16"] == (precision == "fp16")
    model = Layers()
    with torch.autocast("cpu", half_type, enabled=half_type is not None):
        outputs = model(torch.arange(20))
    assert metrics["train/loss"] == pytest.approx(outputs.float().square().sum().item() / 20, rel=1e-5)
    assert {weight.dtype for weight in stored().values()} == {torch.float32}


def test_fp16_scales_the_loss_so_that_tiny_gradients_do_not_underflow():
    config = probe("Introspection", "Layers", weight=1e-8)  # The smallest number in fp16 is 6e-8.
    norms = {}
    for precision in ("fp32", "fp16"):
        status = train(ONE_WHOLE_STEP, {"train.precision": precision, "run.dir": precision}, config=config)
        norms[precision] = status.metrics["train/grad_norm"]
    assert norms["fp16"] == pytest.approx(norms["fp32"], rel=0.05)


def test_fp16_halves_its_scale_at_each_overflow_and_resumes_with_it():
    config = probe("Introspection", "Layers", weight=1000)
    unbroken = train("train.precision=fp16", "run.dir=unbroken", config=config)
    train("train.precision=fp16", "train.steps=2", config=config)
    assert train("train.precision=fp16", config=config).weights_sha256 == unbroken.weights_sha256
    skipped = unbroken.metrics["train/skipped_updates"]
    assert 2 < skipped < 10
    assert unbroken.metrics["train/loss_scale"] == 64 / 2**skipped


def test_the_loss_scale_moves_as_torchs_does():
    ours = LossScale(torch.device("cpu"))
    theirs = torch.amp.GradScaler("cpu", 64.0, growth_interval=500)
    weight = nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([weight], 0.0)
    for finite in [True] * 400 + [False, False] + [True] * 1001:
        weight.grad = theirs.scale(torch.tensor(1.0 if finite else torch.inf))
        theirs.step(optimizer)
        theirs.update()
        ours.update(torch.tensor(finite))
        assert ours.value == theirs.get_scale()
    assert ours.value == 64


def test_fp16_follows_fp32_and_keeps_its_bits():
    train(TRANSFORMER, "run.dir=fp32", "train.steps=2")
    require_same_bits(TRANSFORMER, "train.precision=fp16", "train.steps=8", kill_after=5)
    for name in ("train/loss", "train/grad_norm"):
        assert curve(name)[2] == pytest.approx(curve(name, "fp32")[2], rel=0.01)
        assert curve(name)[2] != curve(name, "fp32")[2]


@pytest.mark.parametrize(("exact", "deterministic"), [(None, True), (True, True), (False, False)])
def test_exact_asks_torch_for_deterministic_kernels(exact, deterministic):
    status = train(ONE_WHOLE_STEP, {"train.exact": exact}, config=probe("Introspection", "Layers"))
    assert status.metrics["train/deterministic"] == deterministic


@pytest.mark.parametrize(("exact", "total"), [(True, 0), (False, 1)])
def test_exact_adds_the_gradients_in_a_tree(exact, total):
    """In fp32, (1e8 + 1) + (-1e8 + 1) is 0, and from left to right the sum is 1."""
    config = probe("SliceGradients", "Layers", gradients=[1e8, 1, -1e8, 1])
    train(ONE_WHOLE_STEP, {"train.micro_batch_size": 5, "train.exact": exact}, config=config)
    torch.testing.assert_close(stored()["output.weight"], Layers().output.weight.detach() - total / 4)


def record_state_size(rank):
    """A setup that writes down, after each update, how many numbers the rank's optimizer holds."""

    def record(optimizer, *_):
        size = sum(tensor.numel() for state in optimizer.state.values() for tensor in state.values())
        Path(f"size-{rank}").write_text(str(size))

    register_optimizer_step_post_hook(record)


@pytest.mark.parametrize(
    "optimizer",
    [{}, {"optimizer.kind": "muon", "optimizer.freeze": {"include": "embedding", "until_step": 2}}],
    ids=["adam", "muon"],
)
def test_each_worker_holds_a_share_of_the_optimizer_state_which_resizes_and_changes_no_bit(optimizer):
    settings = {**optimizer, "train.steps": 8, "checkpoint.every_steps": 4}
    whole = train(settings, "run.dir=whole")
    sharded = {**settings, "train.shard_optimizer": True}
    assert train_on(3, sharded, setup=KillAfter(5)) == [None] * 3
    assert finish_on(2, sharded, setup=record_state_size).weights_sha256 == whole.weights_sha256
    state = stored("optimizer.safetensors")
    torch.testing.assert_close(state, stored("optimizer.safetensors", "whole"), rtol=0, atol=0)
    sizes = [int(Path(f"size-{rank}").read_text()) for rank in range(2)]
    assert sum(sizes) == sum(map(torch.numel, state.values()))
    assert max(sizes) < 0.55 * sum(sizes)


@pytest.mark.parametrize(
    ("config", "settings", "layer", "in_blocks", "outside"),
    [(LSTM, TRANSFORMER, nn.LayerNorm, 4, 1), (LSTM, {}, nn.LSTM, 2, 0), (IMAGES, RESNET, nn.Conv2d, 6, 1)],
    ids=["transformer", "lstm", "resnet"],
)
def test_activation_checkpointing_runs_each_block_twice(config, settings, layer, in_blocks, outside):
    forward = layer.forward
    runs = []

    def counted(module, *inputs):
        if module.training and torch.is_grad_enabled():
            runs.append(module)
        return forward(module, *inputs)

    one_slice = {"train.steps": 1, "train.batch_size": 3, "eval.splits": []}
    with mock.patch.object(layer, "forward", counted):
        train(settings, one_slice, "train.activation_checkpointing=true", config=config)
    assert len(runs) == 2 * in_blocks + outside


@pytest.mark.parametrize(
    ("config", "settings"), [(LSTM, TRANSFORMER), (LSTM, {}), (IMAGES, RESNET), (IMAGES, {**RESNET, **ATTACKED})]
)
def test_activation_checkpointing_changes_no_bit(config, settings):
    short = {**settings, "train.steps": 3, "eval.splits": []}
    plain = train(short, "run.dir=plain", config=config)
    recomputed = finish_on(2, short, "train.activation_checkpointing=true", config=config)
    assert (recomputed.weights_sha256, warnings()) == (plain.weights_sha256, "")


def spectral_model():
    torch.manual_seed(0)
    norm = nn.utils.parametrizations.spectral_norm
    return nn.Sequential(*(nn.Sequential(norm(nn.Linear(8, 64)), nn.GELU(), nn.Linear(64, 8)) for _ in range(3)))


def numbers_saved_for_backward(model):
    """Runs one forward and one backward pass, and returns how many numbers autograd has held between them."""
    saved = []

    def pack(tensor):
        saved.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = model(torch.randn(32, 8, generator=torch.Generator().manual_seed(0))).square().sum()
    loss.backward()
    return sum(saved)


def test_activation_checkpointing_keeps_less_and_moves_a_spectral_norm_once():
    plain = spectral_model()
    recomputing = spectral_model()
    assert recompute_blocks(recomputing) == 3
    assert numbers_saved_for_backward(recomputing) < numbers_saved_for_backward(plain) / 5
    torch.testing.assert_close(recomputing.state_dict(), plain.state_dict(), rtol=0, atol=0)
    for ours, theirs in zip(recomputing.parameters(), plain.parameters(), strict=True):
        assert ours.grad.equal(theirs.grad)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.compile=max-autotune"], "by timing them. Also set train.exact=false"),
        (["train.compile=fast"], "should be true, false, reduce-overhead"),
        (["train.shard_optimizer=true", "optimizer.kind=torch.optim:Adagrad"], "shard_optimizer cannot know"),
    ],
)
def test_options_that_would_break_the_promise_are_refused(settings, message):
    with pytest.raises(raytrain.InputError, match=message):
        train(*settings)


def test_a_profile_names_each_part_of_the_step_and_changes_no_bit():
    status = finish_on(2, "train.steps=9", "train.profile=4", "checkpoint.every_steps=5")
    (table,) = (entry.text for entry in entries() if "over 4 steps" in (entry.text or ""))
    rows = [line.split() for line in table.splitlines()[1:-1]]
    shares = {row[0]: float(row[-1].removesuffix("%")) for row in rows}
    assert sum(shares.values()) == pytest.approx(100, abs=0.5)
    trace = json.loads(gzip.decompress(Path("run/samples/step-00000007-trace.json.gz").read_bytes()))
    names = [event.get("name") for event in trace["traceEvents"]]
    assert [names.count(part) for part in ("forward", "backward", "update", "saving")] == [8, 8, 4, 1]
    assert {"data", "exchange"} <= {*names} & {*shares}
    assert status.weights_sha256 == train("train.steps=9", "run.dir=plain").weights_sha256


@pytest.mark.parametrize(
    ("settings", "metric", "steps"),
    [
        ({}, "valid/loss", [5, 7]),
        ({"every_steps": 3}, "valid/loss", [3, 6, 7]),
        ({"at_start": True}, "valid/loss", [0, 5, 7]),
        ({"splits": ["train"]}, "train_eval/loss", [5, 7]),
        ({"splits": ["train"]}, "valid/loss", []),
        ({"splits": [], "final_splits": ["valid"]}, "valid/loss", [7]),
        ({"final_splits": ["valid"]}, "best_valid/loss", [7]),
    ],
)
def test_each_split_is_evaluated_when_it_is_asked_for(settings, metric, steps):
    train({"eval": {"splits": None, **settings}}, "train.steps=7", config=probe("Introspection", "Layers"))
    assert list(curve(metric)) == steps


def test_a_limit_on_batches_holds_while_training():
    status = train({"eval": {"splits": ["valid"], "max_batches": 2}}, config=probe("Introspection", "Layers"))
    assert status.metrics["valid/count"] == 2 * 4


@pytest.mark.parametrize(("settings", "best_step"), [({}, 3), ({"metric": "gain"}, 2), ({"mode": "max"}, 2)])
def test_the_metric_and_its_mode_decide_the_best_checkpoint(settings, best_step):
    config = probe("KnownScores", "Layers", losses=[2, 4, 1, 3])
    status = train({"eval": {"splits": ["valid"], "every_steps": 1, **settings}}, "train.steps=4", config=config)
    assert status.best_step == best_step


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"every_steps": 3, "keep": 3}, [6, 9, 11]),
        ({"every_epochs": 2}, [10, 11]),
        ({"every_seconds": 1e-9}, [10, 11]),
        ({"keep_every_steps": 4, "keep": 1}, [4, 8, 11]),
    ],
)
def test_checkpoints_are_saved_and_kept_as_asked(settings, steps):
    train({"checkpoint": settings}, "train.steps=11", config=probe("KnownGradients", "Layers"))
    assert saved_steps() == steps


def test_running_out_of_memory_names_the_setting_to_lower():
    with pytest.raises(raytrain.TrainingError, match="ran out of memory.*Lower train.micro_batch_size") as caught:
        train(config=toy("Greedy"))
    assert 'File "' not in str(caught.value)


def test_utilisation_is_the_arithmetic_over_the_peak(monkeypatch):
    monkeypatch.setattr(reporting, "peak_flops", lambda _: 1e9)
    metrics = train(TRANSFORMER, "train.steps=2").metrics
    layers = LSTM["model"]["layers"]
    window = LSTM["task"]["window"]
    vocabulary, width = stored()["embedding.weight"].shape
    flops = 6 * (layers * 12 * width**2 + vocabulary * width) + 12 * layers * width * window
    assert metrics["speed/flop_utilisation"] == pytest.approx(metrics["speed/tokens_per_second"] * flops / 1e9)


def test_an_attacks_arithmetic_is_what_torch_counts():
    task = image_task(RESNET, ATTACKED)
    counter = FlopCounterMode(display=False)
    # The public mode follows modules with hooks that autograd.grad refuses.
    with _FlopCounterMode(counter):
        task.loss(image_slice(6)).total.backward()
    assert 6 * task.flops() == pytest.approx(counter.get_total_flops(), rel=0.03)


def test_gpus_are_known_by_their_names():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-40GB", "NVIDIA L40", "A100 MIG 1g.5gb"]
    assert list(map(peak_of, names)) == [989e12, 756e12, 312e12, None, None]


TYPES = st.sampled_from([torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.float64])


@given(st.dictionaries(st.text("aé/. ", min_size=1), st.tuples(TYPES, st.lists(st.integers(0, 3), max_size=4))))
def test_safetensors_reads_what_a_save_has_laid_out(shapes):
    file = TensorFile()
    for _ in range(2):
        tensors = {name: (3 * torch.rand(shape)).to(dtype).transpose(0, -1) for name, (dtype, shape) in shapes.items()}
        file.fill(tensors)
        torch.testing.assert_close(safetensors.torch.load(bytes(file.content)), tensors, rtol=0, atol=0)
