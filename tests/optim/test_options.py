"""Each training option against an independent value, and through a kill and a resize."""

import math

import numpy as np
import pytest
import torch

import raytrain
from raytrain.config.optimizers import OptimizerSettings, TriggeredAverageSettings
from raytrain.optim.averaging import TriggeredAverage
from raytrain.optim.optimizer import Optimizer
from raytrain.optim.schedules import Span
from tests.support.images import IMAGES
from tests.support.ranks import require_same_bits
from tests.support.runs import TRANSFORMER, curve, stored, train
from tests.support.toys import toy

pytestmark = pytest.mark.usefixtures("corpus", "images")
OWN = "tests.support.own"


def parameters():
    torch.manual_seed(0)
    shapes = {"embedding.weight": (6, 4), "tall.weight": (16, 4), "tall.bias": (16,), "wide.weight": (4, 16)}
    return {name: torch.nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()}


def moved(named, step):
    """How far four steps on random gradients move each."""
    for _ in range(4):
        for each in named.values():
            each.grad = torch.randn_like(each)
        step()
    return {
        name: each.detach() - start for (name, each), start in zip(named.items(), parameters().values(), strict=True)
    }


def ours(**values):
    optimizer = Optimizer(
        OptimizerSettings.model_validate(values), named := parameters(), Span(10), {"embedding.weight"}
    )
    return moved(named, lambda: optimizer.step(1.0, torch.tensor(1.0)))


def test_muon_is_torchs_on_hidden_matrices_and_adamw_on_the_rest():
    named = parameters()
    muon = torch.optim.Muon([named["tall.weight"], named["wide.weight"]], 0.1, 0.2, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW([named["embedding.weight"], named["tall.bias"]], 0.1, weight_decay=0.2)
    expected = moved(named, lambda: (muon.step(), adamw.step()))
    torch.testing.assert_close(
        ours(kind="muon", lr=0.1, weight_decay=0.2), expected, atol=0.005, rtol=0
    )  # torch's is in bf16.


def test_rmsprop_and_groups_follow_the_textbook():
    named, squares = parameters(), {}

    def step():
        for name, each in named.items():
            rate, decay = {"tall": (0.01, 0), "wide": (0.3, 0.2)}.get(name.partition(".")[0], (0.1, 0.2))
            gradient = each.grad + decay * each.data
            squares[name] = 0.9 * squares.get(name, 0) + 0.1 * gradient**2
            each.data -= rate * gradient / (squares[name].sqrt() + 1e-8)

    groups = {"a": {"include": "tall", "lr_factor": 0.1, "weight_decay": 0}, "b": {"exclude": "emb*", "lr": 0.3}}
    expected = moved(named, step)
    torch.testing.assert_close(ours(kind="rmsprop", lr=0.1, alpha=0.9, weight_decay=0.2, groups=groups), expected)


@pytest.mark.parametrize(
    ("kind", "clipped"),
    [("value", lambda g: g.clamp(-0.5, 0.5)), ("tensor_norm", lambda g: g * min(1, 0.5 / g.norm()))],
)
def test_clipping_limits_each_number_or_each_tensor(kind, clipped):
    named = parameters()
    expected = moved(named, lambda: [each.data.sub_(clipped(each.grad)) for each in named.values()])
    torch.testing.assert_close(ours(kind="sgd", lr=1, clip=0.5, clip_kind=kind), expected)


def restarts(step, period=4, growth=2, height=0.5, alpha=0.1):
    """TensorFlow's closed form."""
    index = math.floor(math.log(1 - step / period * (1 - growth)) / math.log(growth) + 1e-9)
    done = (step / period - (1 - growth**index) / (1 - growth)) / growth**index
    return alpha + (1 - alpha) * height**index * (1 + math.cos(math.pi * done)) / 2


@pytest.mark.parametrize(
    ("schedule", "factor"),
    [
        ({"kind": "cosine_restarts", "period_steps": 4, "factor": 0.5, "final_factor": 0.1}, restarts),
        (
            {"kind": "cosine_restarts", "period_epochs": 0.2, "period_factor": 1},
            lambda step: (1 + math.cos(math.pi * (step % 5) / 5)) / 2,
        ),
        ({"kind": "exponential", "period_steps": 7, "factor": 0.3}, lambda step: 0.3 ** (step / 7)),
        ({"kind": "exponential", "staircase": True}, lambda step: 0.5 ** (step // 25)),
        (
            {"kind": "linear", "warmup_epochs": 0.2, "epochs": 1},
            lambda step: min((step + 1) / 5, 1, max(0, (25 - step) / 20)),
        ),
        ({"kind": f"{OWN}:halving", "args": {"floor": 0.2}}, lambda step: max(0.2, 0.5 ** (4 * step // 30))),
        ({"kind": torch.optim.lr_scheduler.StepLR, "args": {"step_size": 6}}, lambda step: 0.1 ** (step // 6)),
        (
            {"kind": "torch.optim.lr_scheduler:ExponentialLR", "args": {"gamma": 0.3}, "interval": "epoch"},
            lambda step: 0.3 ** (step // 25),
        ),
    ],
)
def test_a_schedule_gives_its_rates_across_a_resume(schedule, factor):
    limited = {"optimizer.schedule": {**schedule, **({} if "epochs" in schedule else {"steps": 30})}}
    train(limited, "train.steps=11"), train(limited)
    assert list(curve("train/lr").values()) == pytest.approx([0.02 * factor(step) for step in range(30)])


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer.kind": "muon", "optimizer.clip_kind": "tensor_norm", "optimizer.average.decay": 0.9, **TRANSFORMER},
        {
            "optimizer.kind": "rmsprop",
            "optimizer.momentum": 0.5,
            "optimizer.groups.a": {"include": "layers.0", "until_step": 19},
        },
        {"optimizer.kind": f"{OWN}:Counting", "optimizer.args.memory": 3, "optimizer.decay": "matrices"},
        {"optimizer.kind": "torch.optim:Adagrad", "optimizer.freeze": {"include": "embedding", "until_step": 9}},
        {"eval.splits": ["train", "valid"], "eval.final_splits": ["valid", "test"], "eval.at_start": True},
    ],
    ids=["muon", "rmsprop", "own", "torchs", "splits"],
)
def test_an_option_keeps_the_same_bits(settings):
    require_same_bits(settings)
    assert curve("train/loss")[30] < curve("train/loss")[1]


def test_frozen_parameters_keep_their_values_and_statistics_until_their_step():
    settings = {
        "model.layers": 8,
        "model.width": 4,
        "optimizer.weight_decay": 0.1,
        "optimizer.freeze": {"exclude": ["output", "blocks.2"], "until_step": 10},
    }
    train(settings, "train.steps=0", "run.dir=first", config=IMAGES)
    require_same_bits(settings, "checkpoint.keep_every_steps=10", config=IMAGES, kill_after=6, workers=3)
    first = stored(run="first")
    for step, expected in ((10, ("output", "blocks.2")), (14, ("output", "blocks", "stem"))):
        changed = {
            name for name, each in raytrain.load_model("run", step).state_dict().items() if not each.equal(first[name])
        }
        assert changed == {name for name in first if name.startswith(expected)}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.freeze=weight_hh_l0", "matches nothing. Did you mean layers.[01].weight_hh_l0"),
        ("optimizer.freeze=*", "has no parameter that would train"),
        ("optimizer.groups.a.lr_factr=1", "Did you mean optimizer.groups.a.lr_factor"),
        ("optimizer.schedule={steps: 3, epochs: 1}", "Keep one"),
        ("optimizer.kind=torch.nn:ReLU", "optimizer.args do not fit"),
        ("optimizer.schedule=torch.optim.lr_scheduler:ReduceLROnPlateau", "Use plateau"),
    ],
)
def test_a_mistake_is_explained(override, message):
    with pytest.raises(raytrain.InputError, match=message):
        train(override)


def test_the_moving_average_is_evaluated_and_loaded_unless_the_raw_weights_are_asked_for():
    status = train("train.steps=6", "checkpoint.keep_every_steps=1", "optimizer.average.decay=0.75", "model.tied=true")
    history = [raytrain.load_model("run", step, weights="raw").output.weight.detach() for step in range(1, 7)]
    expected = 0.75 * (0.75 * sum(history[:4]) / 4 + 0.25 * history[4]) + 0.25 * history[5]
    torch.testing.assert_close(raytrain.load_model("run").embedding.weight.detach(), expected)
    assert stored()["output.weight"].equal(history[5])
    for split in ("valid", "test"):
        assert raytrain.eval("run", split=split)["loss"] == status.metrics[f"{split}/loss"]
    assert raytrain.eval("run", "eval.weights=raw")["loss"] != status.metrics["test/loss"]


def test_averaging_is_triggered_as_in_the_paper():
    for scores in np.random.default_rng(0).normal(-0.3 * np.arange(30), 1, (20, 30)).tolist():
        average = TriggeredAverage(TriggeredAverageSettings(), layer := torch.nn.Linear(1, 1), layer)
        expected = [index for index, score in enumerate(scores) if index > 5 and score > min(scores[: index - 5])]
        assert [index for index, score in enumerate(scores) if average.observe(score)] == expected[:1]


def test_a_run_ends_early_and_goes_on_with_more_patience():
    config = toy("Scripted", scores=[3, 2, 2.5, 1, 1.5, 1.2, 1.1, 0.5, 0.6, 0.7])
    status = train("eval.every_steps=1", "eval.patience=2", config=config)
    assert (status.state, status.step, status.checkpoint_step, status.best_step) == ("finished", 6, 6, 4)
    assert train("eval.every_steps=1", "eval.patience=2", config=config).attempts == 1
    assert train("eval.every_steps=1", "eval.patience=4", config=config).best_step == 8


def test_no_epochs_saves_and_scores_the_first_weights_and_leaves_the_schedule_open():
    settings = ["optimizer.schedule=cosine", "eval.final_splits=[train,test]"]
    status = train(*settings, "train.epochs=0")
    assert (status.state, status.checkpoint_step) == ("finished", 0)
    assert (
        status.metrics["train_eval/loss"]
        == raytrain.eval("run", split="train")["loss"]
        == pytest.approx(math.log(13), abs=0.05)
    )
    assert train(*settings).weights_sha256 == train(*settings, "run.dir=unbroken").weights_sha256
