"""What `train.cuda_graphs` promises. The same tests run on a GPU, and with tapes for graphs on a CPU."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import raytrain
from raytrain import Loss, Task
from raytrain.engine.step import replay
from tests.support.images import IMAGES
from tests.support.oddities import Plain, config_of
from tests.support.poison import poisoned
from tests.support.ranks import KillAfter, finish_on, train_on
from tests.support.registry import combinations
from tests.support.runs import LSTM, TRANSFORMER, curve, entries, train

RESNET = {"model.kind": "resnet", "model.layers": 8, "model.width": 4, "optimizer.kind": "momentum", "task.flip": True}
ATTACK = {"kind": "pgd", "epsilon": 0.1, "steps": 2}
COSINE = {"optimizer.schedule": {"kind": "cosine", "warmup_steps": 8}, "optimizer.lr": 0.01}
OPTIONS = {
    "muon": (LSTM, {**TRANSFORMER, "optimizer.kind": "muon", "optimizer.weight_decay": 0.1}),
    "rmsprop": (LSTM, {"optimizer.kind": "rmsprop", "optimizer.momentum": 0.5, "optimizer.weight_decay": 0.1}),
    "clip-by-value": (LSTM, {"optimizer.clip_kind": "value", "optimizer.clip": 0.01}),
    "fp16": (LSTM, {**TRANSFORMER, "train.precision": "fp16"}),
    "average": (IMAGES, {**RESNET, "optimizer.average": {"kind": "moving"}, "eval.every_steps": 8}),
    "thaw": (IMAGES, {**RESNET, "optimizer.freeze": {"include": "stem", "until_step": 9}}),
    "mixup": (IMAGES, {**RESNET, "task.mixup": 0.4, "task.label_smoothing": 0.1}),
    "restarts": (IMAGES, {**RESNET, "task.kind": "adversarial", "task.attack": {**ATTACK, "restarts": 2}}),
    "l2": (
        IMAGES,
        {**RESNET, "task.kind": "adversarial", "task.attack": {**ATTACK, "norm": "l2"}, "task.ramp_epochs": 3},
    ),
    "windows": (LSTM, {"task.variable_window": True, "task.activation_penalty": 1, "train.steps": 120}),
    "spikes": (LSTM, {"train.skip_spikes": 0.1, "optimizer.lr": 0.3, "train.steps": 60}),
    "spikes-in-fp16": (LSTM, {**TRANSFORMER, "train.skip_spikes": 0.1, "train.precision": "fp16", "train.steps": 30}),
    "rollbacks": (LSTM, {"train.rollbacks": 1, "train.steps": 30}),
    "many-slices": (IMAGES, {**RESNET, "train.micro_batch_size": 1}),
}
CASES = [*combinations(), *(pytest.param(*case, id=name) for name, case in OPTIONS.items())]
ON_RANKS = {
    "lstm": (LSTM, {}),
    "resnet": (
        IMAGES,
        {**RESNET, "train.shard_optimizer": True, "optimizer.freeze": {"include": "stem", "until_step": 20}},
    ),
    "gan": (IMAGES, {"task.kind": "gan", "model": {"kind": "dcgan", "width": 4, "latent": 4}}),
}


class Annealed(Task):
    """Reads the step and the epoch, draws noise, and has one gradient that is not finite."""

    capturable = True

    def loss(self, rows):
        inputs = torch.randn(len(rows[0]), 4, device=rows[0].device) + rows[0][:, None] / 10
        weight = self.weight(rows) * torch.where(rows.step == 11, math.nan, 1)
        return Loss.mean(weight * F.mse_loss(self.model(inputs), inputs[:, :3].sin()), len(inputs))

    def weight(self, rows):
        return (rows.step / 20).clamp(max=1) + rows.epoch.cos().float() / 4


class Counting(Plain):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("calls", torch.zeros(()))

    def bend(self, hidden):
        self.calls += 1
        return self.norm(hidden) + self.calls.sin()


class Switched(Annealed):
    """A hook changes a Python number once."""

    factor = 1.0

    def weight(self, rows):
        return self.factor

    def after_step(self, step):
        if step == 9:
            self.factor = 0.1


class Drifting(Switched):
    def after_step(self, step):
        self.factor = 1 / step


class Reading(Annealed):
    def weight(self, rows):
        return 1 / (1 + rows.step.item())


class DrawingFromNumpy(Annealed):
    def weight(self, rows):
        return np.random.uniform()


class Undeclared(Annealed):
    capturable = False

    def loss(self, rows):
        return Loss.mean(self.model(torch.ones(3, 4, device=rows[0].device)).square().mean() / (1 + rows.step), 3)


class Rebinding(Counting):
    def bend(self, hidden):
        self.calls = self.calls + 1
        return hidden + self.calls.sin()


class Sparse(Plain):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 4, sparse=True)

    def bend(self, hidden):
        return hidden + self.table(hidden.argmax(1))


class Flat(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Dropout(), nn.Linear(192, 3))


class Declared(Flat):
    capturable = True


FALLBACKS = [
    (Plain, Undeclared, "your task does not set capturable = True"),
    (Plain, Reading, "the step waits for the GPU"),
    (Plain, DrawingFromNumpy, "draws random numbers on the host"),
    (Plain, Drifting, "keeps changing"),
    (Rebinding, Annealed, "replaces a buffer"),
    (Sparse, Annealed, "a gradient is sparse"),
]


def notes(run="run"):
    return [entry.text for entry in entries(run) if entry.kind == "note" and "CUDA graphs" in entry.text]


def require_equal_runs(first, second):
    status = raytrain.status(first)
    assert (status.state, status.weights_sha256) == ("finished", raytrain.status(second).weights_sha256)
    for name in (name for name in status.metrics if not name.startswith("speed/")):
        assert repr(curve(name, first)) == repr(curve(name, second)), name


class WithGraphs:
    """A setup for a rank, which then notes each of its replays in a file."""

    def __init__(self, install, kill_after=None):
        self.install = install
        self.kill_after = kill_after

    def __call__(self, rank):
        graph_class = self.install()
        launch = graph_class.replay

        def noted(graph, seeds):
            with open(f"replays-{rank}", "a") as file:
                file.write(".")
            launch(graph, seeds)

        graph_class.replay = noted
        if self.kill_after:
            KillAfter(self.kill_after)(rank)


@pytest.mark.usefixtures("corpus", "images")
class Replays:
    """A subclass gives the `device`'s settings, and an `install` that returns the class of its graphs."""

    @pytest.fixture(autouse=True)
    def _count_replays(self, monkeypatch):
        graph_class = type(self).install(monkeypatch.setattr)
        launch = graph_class.replay
        self.replays = []
        monkeypatch.setattr(
            graph_class, "replay", lambda graph, seeds: (self.replays.append(seeds), launch(graph, seeds))
        )

    def compare(self, config, *settings, graphs="true"):
        train(*settings, self.device, "train.cuda_graphs=false", "run.dir=eager", config=config)
        assert not self.replays
        train(*settings, self.device, f"train.cuda_graphs={graphs}", config=config)
        require_equal_runs("run", "eager")

    @pytest.mark.parametrize(("config", "settings"), CASES)
    def test_graphs_on_and_off_give_the_same_bits(self, config, settings, request):
        if config["data"].get("kind") in ("texts", "preferences"):  # Their rows' lengths vary, and must recur.
            request.getfixturevalue("sequences")
            settings = {**settings, "train.steps": 40, "train.batch_size": 2, "log.every_steps": 1}
        self.compare(config, COSINE, {"train.steps": 20, "log.every_steps": 4, "eval.every_steps": 11}, settings)
        assert any(self.replays)
        assert {} in self.replays  # An update, which draws nothing.

    @pytest.mark.parametrize(("model", "task"), [(Counting, Annealed), (Plain, Switched)])
    @pytest.mark.parametrize("optimizer", ["momentum", "adamw", "rmsprop", "muon"])
    def test_a_capturable_task_is_replayed_with_its_step_its_buffers_and_its_skips(self, model, task, optimizer):
        self.compare(config_of(model, task), {"train.steps": 20, "optimizer.kind": optimizer}, COSINE, graphs="auto")
        assert len(self.replays) >= 20
        assert raytrain.status("run").metrics["train/skipped_updates"] == 1
        assert math.isfinite(raytrain.status("run").metrics["valid/loss"])
        assert not notes()

    @pytest.mark.parametrize(("model", "task", "reason"), FALLBACKS)
    def test_auto_trains_eagerly_and_says_why_and_true_is_an_error(self, model, task, reason):
        config = config_of(model, task)
        self.compare(config, "train.steps=16", graphs="auto")
        (note,) = notes()
        assert reason in note
        with pytest.raises(raytrain.InputError, match=f"train.cuda_graphs is true, but .*{reason}.*Set it to auto"):
            train(self.device, "train.steps=16", "train.cuda_graphs=true", "run.dir=demanded", config=config)

    @pytest.mark.parametrize(("key", "metric"), [("skip_spikes", "skipped_spikes"), ("rollbacks", "rollbacks")])
    def test_a_replayed_run_skips_its_spikes_and_rolls_back_as_an_eager_one_does(self, key, metric):
        self.compare(poisoned(), f"train.{key}=6")
        assert raytrain.status("run").metrics[f"train/{metric}"] > 0
        assert len(self.replays) > 100

    def test_a_gans_encoder_is_replayed(self):
        gan = {"task.kind": "gan", "model": {"kind": "dcgan", "width": 4, "latent": 4}}
        train(gan, "train.steps=2", "run.dir=gan", config=IMAGES)
        self.compare(IMAGES, gan, {"task.kind": "gan_encoder", "init.source": "gan"})
        assert self.replays

    def test_shapes_beyond_the_cap_run_eagerly(self, monkeypatch):
        monkeypatch.setattr(replay, "MAX_GRAPHS", 3)
        self.compare(*OPTIONS["windows"])
        assert 0 < len(self.replays) < 120

    @pytest.mark.parametrize(("config", "settings"), ON_RANKS.values(), ids=ON_RANKS)
    def test_a_run_that_is_killed_resized_and_switched_ends_with_the_same_bits(self, config, settings):
        settings = [settings, self.device, COSINE, {"train.steps": 36, "checkpoint.every_steps": 4}]
        install = type(self).install
        train(*settings, "train.cuda_graphs=false", "run.dir=eager", config=config)
        assert train_on(1, *settings, config=config, setup=WithGraphs(install, 9)) == [None]
        assert train_on(2, *settings, "train.cuda_graphs=false", config=config, setup=KillAfter(13)) == [None, None]
        finish_on(2, *settings, "train.cuda_graphs=true", config=config, setup=WithGraphs(install))
        require_equal_runs("run", "eager")
        with open("replays-1") as replays:
            assert len(replays.read()) > 10
