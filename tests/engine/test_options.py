"""The options that are meant for GPUs, as far as a CPU can check them."""

import gzip
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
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
from tests.support.ranks import KillAfter, finish_on, require_same_bits, train_on
from tests.support.runs import LSTM, TRANSFORMER, curve, entries, stored, train, warnings
from tests.support.toys import toy

pytestmark = pytest.mark.usefixtures("corpus", "images")
RESNET = {"model.kind": "resnet", "model.layers": 8, "model.width": 4, "optimizer.kind": "momentum"}
ATTACKED = {"task": {"kind": "adversarial", "attack": {"kind": "pgd", "epsilon": 0.03, "steps": 2}}}


class Reads(TorchDispatchMode):
    """Counts what would make the host wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.count += function.overloadpacket.__name__ in ("_local_scalar_dense", "is_nonzero", "nonzero", "item")
        return function(*arguments, **(options or {}))


@pytest.mark.parametrize(
    ("config", "settings"),
    [(LSTM, {**TRANSFORMER, "train.precision": "fp16"}), (LSTM, {}), (IMAGES, {**RESNET, **ATTACKED})],
)
def test_an_ordinary_step_reads_nothing_back_from_the_device(config, settings, monkeypatch):
    step, reads = Loop.step, []

    def counted(loop):
        with Reads() as mode:
            step(loop)
        reads.append(mode.count)

    monkeypatch.setattr(Loop, "step", counted)
    train(settings, "train.steps=5", "log.every_steps=5", "optimizer.average.kind=moving", config=config)
    assert reads[:4] == [0] * 4
    assert reads[4]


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


def test_the_loss_scale_moves_as_torchs_does():
    ours, theirs = LossScale(torch.device("cpu")), torch.amp.GradScaler("cpu", 64.0, growth_interval=500)
    optimizer = torch.optim.SGD([weight := nn.Parameter(torch.ones(()))], 0.0)
    for finite in [True] * 400 + [False, False] + [True] * 1001:
        weight.grad = theirs.scale(torch.tensor(1.0 if finite else torch.inf))
        theirs.step(optimizer)
        theirs.update()
        ours.update(torch.tensor(finite))
        assert ours.state()[0] == theirs.get_scale()
    assert ours.state() == (64, 1)


def test_fp16_follows_fp32_and_resumes_with_its_scale(monkeypatch):
    train(TRANSFORMER, "run.dir=whole")
    settings = {**TRANSFORMER, "train.precision": "fp16"}
    require_same_bits(settings)
    for name in ("train/loss", "train/grad_norm"):
        assert curve(name)[2] == pytest.approx(curve(name, "whole")[2], rel=0.01)
    monkeypatch.setattr("raytrain.engine.step.nonfinite._FIRST", 2.0**16)
    unbroken = train(settings, "run.dir=overflowing")
    train(settings, "run.dir=stopped", "train.steps=12")
    assert train(settings, "run.dir=stopped").weights_sha256 == unbroken.weights_sha256
    assert unbroken.metrics["train/loss_scale"] == 2 ** (16 - unbroken.metrics["train/skipped_updates"]) < 2**16


@pytest.mark.parametrize(
    "optimizer",
    [{}, {"optimizer.kind": "muon", "optimizer.freeze": {"include": "embedding", "until_step": 10}}],
)
def test_sharded_optimizer_state_resizes_and_changes_no_bit(optimizer):
    settings = {**optimizer, "checkpoint.every_steps": 4, "train.shard_optimizer": True}
    whole = train(optimizer, "run.dir=whole")
    assert train_on(3, settings, setup=KillAfter(17)) == [None] * 3
    assert finish_on(2, settings).weights_sha256 == whole.weights_sha256
    file = "optimizer.safetensors"
    torch.testing.assert_close(stored(file), stored(file, "whole"), rtol=0, atol=0)


def write_state_size(rank):
    step = Loop.step

    def noted(loop):
        step(loop)
        Path(f"size-{rank}").write_text(
            str(sum(map(torch.numel, loop.state.updaters[0].optimizer.state()[1].values())))
        )

    Loop.step = noted


def test_each_worker_holds_its_share_of_the_optimizer_state():
    finish_on(2, "train.shard_optimizer=true", "train.steps=2", setup=write_state_size)
    sizes = [int(path.read_text()) for path in Path().glob("size-*")]
    assert sum(sizes) == sum(map(torch.numel, stored("optimizer.safetensors").values())) > 1.8 * max(sizes)


@pytest.mark.parametrize(
    ("config", "settings"), [(LSTM, TRANSFORMER), (LSTM, {}), (IMAGES, RESNET), (IMAGES, {**RESNET, **ATTACKED})]
)
def test_activation_checkpointing_changes_no_bit(config, settings):
    plain = train(settings, "run.dir=plain", "train.steps=6", config=config)
    recomputed = finish_on(2, settings, "train.activation_checkpointing=true", "train.steps=6", config=config)
    assert (recomputed.weights_sha256, warnings()) == (plain.weights_sha256, "")


def test_activation_checkpointing_keeps_less_and_moves_a_spectral_norm_once():
    results = []
    for recomputes in (False, True):
        torch.manual_seed(0)
        norm, kept = nn.utils.parametrizations.spectral_norm, []
        model = nn.Sequential(*(nn.Sequential(norm(nn.Linear(8, 64)), nn.GELU(), nn.Linear(64, 8)) for _ in range(3)))
        assert not recomputes or recompute_blocks(model) == 3
        with torch.autograd.graph.saved_tensors_hooks(lambda each, kept=kept: kept.append(each) or each, lambda x: x):
            loss = model(torch.randn(32, 8)).square().sum()
        loss.backward()
        results.append((sum(map(torch.numel, kept)), [each.grad for each in model.parameters()], model.state_dict()))
    assert results[1][0] < results[0][0] / 5
    torch.testing.assert_close(results[0][1:], results[1][1:], rtol=0, atol=0)


def test_a_compile_mode_trains_as_eager_does():
    settings = {"model.kind": "softmax", "train.steps": 4, "train.micro_batch_size": 5}
    train(settings, "run.dir=eager", config=IMAGES)
    train(settings, "train.compile=reduce-overhead", config=IMAGES)
    torch.testing.assert_close(stored(), stored(run="eager"))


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
    status = finish_on(2, "train.profile=4", "checkpoint.every_steps=5")
    (table,) = (entry.text for entry in entries() if "over 4 steps" in (entry.text or ""))
    shares = {line.split()[0]: float(line.split()[-1][:-1]) for line in table.splitlines()[1:-1]}
    assert sum(shares.values()) == pytest.approx(100, abs=0.5)
    trace = json.loads(gzip.decompress(Path("run/samples/step-00000007-trace.json.gz").read_bytes()))
    names = [event.get("name") for event in trace["traceEvents"]]
    assert [names.count(part) for part in ("forward", "backward", "update", "saving")] == [8, 8, 4, 1]
    assert {"data", "exchange"} <= {*names} & {*shares}
    assert status.weights_sha256 == train("run.dir=plain").weights_sha256


def test_running_out_of_memory_names_the_setting_to_lower():
    with pytest.raises(raytrain.TrainingError, match="ran out of memory.*Lower train.micro_batch_size") as caught:
        train(config=toy("Greedy"))
    assert 'File "' not in str(caught.value)


def test_utilisation_is_the_arithmetic_over_the_peak(monkeypatch):
    monkeypatch.setattr(reporting, "peak_flops", lambda _: 1e9)
    metrics = train(TRANSFORMER, "train.steps=2").metrics
    layers, width, window, vocabulary = 2, 12, 6, len(stored()["embedding.weight"])
    flops = 6 * (layers * 12 * width**2 + vocabulary * width) + 12 * layers * width * window
    assert metrics["speed/flop_utilisation"] == pytest.approx(metrics["speed/tokens_per_second"] * flops / 1e9)


def test_an_attacks_arithmetic_is_what_torch_counts():
    task = image_task(RESNET, ATTACKED)
    # The public mode follows modules with hooks that autograd.grad refuses.
    with _FlopCounterMode(counter := FlopCounterMode(display=False)):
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
