"""Each option of the optimizer against a plain implementation, and through a kill and a resize."""

import math

import numpy as np
import pytest
import torch
from torch import nn, optim

import raytrain
from raytrain.config.optimizers import TriggeredAverageSettings
from raytrain.optim.averaging import TriggeredAverage
from tests.support.images import IMAGES
from tests.support.probes import Layers, draw_like, probe
from tests.support.ranks import require_same_bits
from tests.support.runs import TRANSFORMER, curve, stored, train
from tests.support.toys import toy

OWN = "tests.support.own"
STEPS = 4


def trained(optimizer, steps=STEPS, task="KnownGradients"):
    """The weights that a run with these optimizer settings ends with."""
    train({"optimizer": optimizer, "train.steps": steps}, config=probe(task, "Layers"))
    return stored()


def steps_of(model, steps=STEPS):
    """Yields each step's number, with the gradients that `KnownGradients` gives at that step in place."""
    for step in range(steps):
        for name, gradient in draw_like(model, step).items():
            model.get_parameter(name).grad = gradient
        yield step


def sgd_history(rates):
    """The weights after each step of plain SGD at these rates."""
    model = Layers()
    history = []
    for step in steps_of(model, len(rates)):
        for parameter in model.parameters():
            parameter.data -= rates[step] * parameter.grad
        history.append({name: weight.clone() for name, weight in model.state_dict().items()})
    return history


def weighted_sum(history, shares):
    return {
        name: sum(share * weights[name] for weights, share in zip(history, shares, strict=True)) for name in history[0]
    }


@pytest.mark.parametrize(
    ("kind", "plain", "options"),
    [
        ("sgd", optim.SGD, {"momentum": 0.5, "nesterov": True}),
        ("adam", optim.Adam, {"betas": (0.5, 0.7), "eps": 0.1}),
        ("adamw", optim.AdamW, {"betas": (0.5, 0.7), "eps": 0.1}),
        ("rmsprop", optim.RMSprop, {"alpha": 0.7, "momentum": 0.5, "eps": 0.1}),
    ],
    ids=["sgd", "adam", "adamw", "rmsprop"],
)
def test_an_optimizer_takes_torchs_steps(kind, plain, options):
    options = {"lr": 0.1, "weight_decay": 0.2, **options}
    model = Layers()
    optimizer = plain(model.parameters(), **options)
    for _ in steps_of(model):
        optimizer.step()
    torch.testing.assert_close(trained({"kind": kind, **options}), model.state_dict())


def test_a_users_optimizer_gets_its_arguments_and_decays_only_matrices():
    model = Layers()
    matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
    optimizer = optim.Adagrad([{"params": matrices, "weight_decay": 0.2}, {"params": model.tall.bias}], 0.1, 0.5)
    for _ in steps_of(model):
        optimizer.step()
    settings = {"kind": "torch.optim:Adagrad", "args": {"lr_decay": 0.5}, "lr": 0.1, "weight_decay": 0.2}
    torch.testing.assert_close(trained({**settings, "decay": "matrices"}), model.state_dict())


def test_muon_is_torchs_on_hidden_matrices_and_adamw_on_the_rest():
    model = Layers()
    shared = {"lr": 0.1, "weight_decay": 0.2}
    for_adamw = {"betas": (0.5, 0.7), "eps": 0.3}
    muon = optim.Muon([model.tall.weight, model.wide.weight], **shared, momentum=0.5, adjust_lr_fn="match_rms_adamw")
    adamw = optim.AdamW([model.embedding.weight, model.tall.bias, model.output.weight], **shared, **for_adamw)
    for _ in steps_of(model):
        muon.step()
        adamw.step()
    weights = trained({"kind": "muon", "momentum": 0.5, **shared, **for_adamw})
    torch.testing.assert_close(weights, model.state_dict(), atol=0.005, rtol=0)  # torch's Muon computes in bf16.


def test_rmsprop_and_groups_follow_the_textbook():
    model = Layers()
    rates_and_decays = {"embedding": (0.1, 0.2), "tall": (0.01, 0), "wide": (0.3, 0.2), "output": (0.3, 0.2)}
    squares = {}
    for _ in steps_of(model):
        for name, parameter in model.named_parameters():
            rate, decay = rates_and_decays[name.partition(".")[0]]
            gradient = parameter.grad + decay * parameter.data
            squares[name] = 0.9 * squares.get(name, 0) + 0.1 * gradient**2
            parameter.data -= rate * gradient / (squares[name].sqrt() + 1e-8)
    groups = {"a": {"include": "tall", "lr_factor": 0.1, "weight_decay": 0}, "b": {"exclude": "emb*", "lr": 0.3}}
    weights = trained({"kind": "rmsprop", "lr": 0.1, "alpha": 0.9, "weight_decay": 0.2, "groups": groups})
    torch.testing.assert_close(weights, model.state_dict())


def test_each_phase_steps_with_its_own_settings():
    model = Layers()
    optimizers = [optim.SGD(model.tall.parameters(), 0.1), optim.Adam(model.wide.parameters(), 0.3)]
    for _ in steps_of(model):
        for optimizer in optimizers:
            optimizer.step()
    settings = {"kind": "sgd", "lr": 0.1, "phases": {"wide": {"kind": "adam", "lr": 0.3}}}
    torch.testing.assert_close(trained(settings, task="TwoPhases"), model.state_dict())


@pytest.mark.parametrize(
    ("kind", "clip"),
    [
        ("norm", lambda gradient, total_norm: gradient * min(1, 0.5 / total_norm)),
        ("tensor_norm", lambda gradient, _: gradient * min(1, 0.5 / gradient.norm())),
        ("value", lambda gradient, _: gradient.clamp(-0.5, 0.5)),
    ],
    ids=["norm", "tensor_norm", "value"],
)
def test_clipping_limits_all_gradients_each_tensor_or_each_number(kind, clip):
    model = Layers()
    for _ in steps_of(model):
        total_norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm()
        for parameter in model.parameters():
            parameter.data -= clip(parameter.grad, total_norm)
    torch.testing.assert_close(trained({"kind": "sgd", "lr": 1, "clip": 0.5, "clip_kind": kind}), model.state_dict())


@pytest.mark.parametrize(
    ("settings", "frozen_steps"),
    [
        ({"freeze": {"include": "tall", "exclude": "*.bias"}}, 7),
        ({"freeze": {"include": "tall.weight", "until_step": 2}}, 2),
        ({"freeze": {"include": "tall.weight", "until_epoch": 1}}, 5),
        ({"groups": {"late": {"include": "tall.weight", "until_step": 2}}}, 2),
        ({"groups": {"late": {"include": "tall.weight", "until_epoch": 0.6}}}, 3),
    ],
)
def test_a_frozen_parameter_misses_exactly_the_steps_before_its_limit(settings, frozen_steps):
    expected = sgd_history([1] * 7)[-1]
    late_rates = [0 if step < frozen_steps else 1 for step in range(7)]
    expected["tall.weight"] = sgd_history(late_rates)[-1]["tall.weight"]
    torch.testing.assert_close(trained({"kind": "sgd", "lr": 1, **settings}, steps=7), expected)


@pytest.mark.usefixtures("images")
def test_frozen_parameters_keep_their_values_and_statistics_until_their_step():
    settings = {
        "model.layers": 8,
        "model.width": 4,
        "optimizer.weight_decay": 0.1,
        "optimizer.freeze": {"exclude": ["output", "blocks.2"], "until_step": 6},
    }
    train(settings, "train.steps=0", "run.dir=first", config=IMAGES)
    short = ["train.steps=8", "checkpoint.keep_every_steps=6"]
    require_same_bits(settings, *short, config=IMAGES, kill_after=5, workers=3)
    first = stored(run="first")
    for step, expected in ((6, ("output", "blocks.2")), (8, ("output", "blocks", "stem"))):
        weights = raytrain.load_model("run", step).state_dict()
        changed = {name for name in first if not weights[name].equal(first[name])}
        assert changed == {name for name in first if name.startswith(expected)}


def restarts(step, period=2, growth=3, height=0.5, alpha=0.1):
    """The closed form of TensorFlow's `CosineDecayRestarts`."""
    index = math.floor(math.log(1 - step / period * (1 - growth)) / math.log(growth) + 1e-9)
    done = (step / period - (1 - growth**index) / (1 - growth)) / growth**index
    return alpha + (1 - alpha) * height**index * (1 + math.cos(math.pi * done)) / 2


# For each case, the schedule and its factor at a step. The run has 12 steps, and an epoch has 5.
SCHEDULES = {
    "warmup": ({"warmup_steps": 7}, lambda step: min(1, (step + 1) / 7)),
    "epoch_decay": (
        {"kind": "epoch_decay", "factor": 0.3, "after_epochs": 2},
        lambda step: 0.3 if step >= 10 else 1,
    ),
    "linear": (
        {"kind": "linear", "warmup_epochs": 0.4, "epochs": 2, "final_factor": 0.2},
        lambda step: np.interp(step, [0, 1, 2, 10], [0.5, 1, 1, 0.2]),
    ),
    "stable_decay": (
        {"kind": "stable_decay", "steps": 10, "decay_fraction": 0.7, "final_factor": 0.2},
        lambda step: np.interp(step, [3, 10], [1, 0.2]),
    ),
    "triangular": (
        {"kind": "triangular", "steps": 12, "peak_fraction": 0.25},
        lambda step: np.interp(step + 1, [0, 3, 12], [0, 1, 0]),
    ),
    "milestones": (
        {"kind": "milestones", "steps": 12, "at_steps": [2], "at_fractions": [0.5], "at_epochs": [2], "factor": 0.5},
        lambda step: 0.5 ** np.searchsorted([2, 6, 10], step, side="right"),
    ),
    "restarts": (
        {"kind": "cosine_restarts", "period_steps": 2, "period_factor": 3, "factor": 0.5, "final_factor": 0.1},
        restarts,
    ),
    "even_restarts": (
        {"kind": "cosine_restarts", "period_epochs": 0.6, "period_factor": 1},
        lambda step: (1 + math.cos(math.pi * (step % 3) / 3)) / 2,
    ),
    "exponential": ({"kind": "exponential", "period_steps": 7, "factor": 0.3}, lambda step: 0.3 ** (step / 7)),
    "staircase": ({"kind": "exponential", "staircase": True}, lambda step: 0.5 ** (step // 5)),
    "exponential_in_epochs": ({"kind": "exponential", "period_epochs": 2}, lambda step: 0.5 ** (step / 10)),
    "function": (
        {"kind": f"{OWN}:halving", "steps": 12, "args": {"floor": 0.2}},
        lambda step: max(0.2, 0.5 ** (step // 3)),
    ),
    "torch_by_step": ({"kind": optim.lr_scheduler.StepLR, "args": {"step_size": 3}}, lambda step: 0.1 ** (step // 3)),
    "torch_by_epoch": (
        {"kind": "torch.optim.lr_scheduler:ExponentialLR", "args": {"gamma": 0.3}, "interval": "epoch"},
        lambda step: 0.3 ** (step // 5),
    ),
}


@pytest.mark.parametrize(("schedule", "factor"), SCHEDULES.values(), ids=SCHEDULES)
def test_a_schedules_rates_are_reported_and_applied_across_a_resume(schedule, factor):
    settings = {"kind": "sgd", "lr": 0.5, "schedule": schedule}
    rates = [0.5 * float(factor(step)) for step in range(12)]
    trained(settings, steps=4)
    torch.testing.assert_close(trained(settings, steps=12), sgd_history(rates)[-1])
    assert list(curve("train/lr").values()) == pytest.approx(rates)


def validated_each_step(optimizer, losses):
    """Trains with SGD at a rate of 1, for as many steps as there are validation losses."""
    settings = {"eval": {"splits": ["valid"], "every_steps": 1}, "train.steps": len(losses)}
    optimizer = {"kind": "sgd", "lr": 1, **optimizer}
    train(settings, {"optimizer": optimizer}, config=probe("KnownScores", "Layers", losses=losses))


def test_the_rate_falls_by_its_factor_once_a_plateau_outlasts_the_patience():
    validated_each_step({"schedule": {"kind": "plateau", "factor": 0.5, "patience": 1}}, losses=[1, 2, 2, 2, 2, 2])
    torch.testing.assert_close(stored(), sgd_history([1, 1, 1, 0.5, 0.5, 0.25])[-1])


def test_a_moving_average_begins_at_its_step_as_a_plain_mean():
    trained({"kind": "sgd", "lr": 1, "average": {"decay": 0.6, "start_step": 2}}, steps=5)
    expected = weighted_sum(sgd_history([1] * 5), shares=[0, 0, 0.3, 0.3, 0.4])
    torch.testing.assert_close(raytrain.load_model("run", trust=True).state_dict(), expected)


def test_a_triggered_average_is_the_mean_of_the_weights_since_validation_stalled():
    validated_each_step({"average": {"kind": "triggered", "window": 2}}, losses=[1, 2, 2, 2, 2, 2])
    expected = weighted_sum(sgd_history([1] * 6), shares=[0, 0, 0, 0, 0.5, 0.5])
    torch.testing.assert_close(raytrain.load_model("run", "latest", trust=True).state_dict(), expected)


@pytest.mark.usefixtures("corpus")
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
    layer = nn.Linear(1, 1)
    for scores in np.random.default_rng(0).normal(-0.3 * np.arange(30), 1, (20, 30)).tolist():
        average = TriggeredAverage(TriggeredAverageSettings(), layer, layer)
        expected = [index for index, score in enumerate(scores) if index > 5 and score > min(scores[: index - 5])]
        assert [index for index, score in enumerate(scores) if average.observe(score)] == expected[:1]


@pytest.mark.usefixtures("corpus")
@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer.kind": "muon", "optimizer.clip_kind": "tensor_norm", "optimizer.average.decay": 0.9, **TRANSFORMER},
        {
            "optimizer.kind": "rmsprop",
            "optimizer.momentum": 0.5,
            "optimizer.groups.a": {"include": "layers.0", "until_step": 6},
        },
        {"optimizer.kind": f"{OWN}:Counting", "optimizer.args.memory": 3, "optimizer.decay": "matrices"},
        {"optimizer.kind": "torch.optim:Adagrad", "optimizer.freeze": {"include": "embedding", "until_step": 2}},
        {"eval.splits": ["train", "valid"], "eval.final_splits": ["valid", "test"], "eval.at_start": True},
    ],
    ids=["muon", "rmsprop", "own", "torchs", "splits"],
)
def test_an_option_keeps_the_same_bits(settings):
    """The run resumes from step 4, so one group thaws before the resume and one after it."""
    require_same_bits(settings, "train.steps=8", "eval.every_steps=6", "eval.max_batches=2", kill_after=5)


def test_odd_parameters_and_their_average_keep_their_bits_through_a_kill_and_sharding():
    config = toy("Shrinking", samples=20)
    config["model"]["kind"] = "tests.support.probes:OddParameters"
    settings = {"optimizer": {"kind": "adamw", "weight_decay": 0.1, "clip": 1, "average": {"decay": 0.9}}}
    short = ["train.steps=8", "train.micro_batch_size=1"]
    require_same_bits(settings, *short, config=config, kill_after=5, then=["train.shard_optimizer=true"])
    resumed = raytrain.load_model("run", "latest", trust=True)
    unbroken = raytrain.load_model("unbroken", "latest", trust=True)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    assert not resumed.complex.equal(raytrain.load_model("run", "latest", weights="raw", trust=True).complex)
    assert resumed.spare.tolist() == [1, 1, 1]


@pytest.mark.usefixtures("corpus")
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
def test_a_mistake_is_refused_with_advice(override, message):
    with pytest.raises(raytrain.InputError, match=message):
        train(override)


def test_a_run_ends_early_and_goes_on_with_more_patience():
    config = toy("Scripted", scores=[3, 2, 2.5, 1, 1.5, 1.2, 1.1, 0.5, 0.6, 0.7])
    status = train("eval.every_steps=1", "eval.patience=2", config=config)
    assert (status.state, status.step, status.checkpoint_step, status.best_step) == ("finished", 6, 6, 4)
    assert train("eval.every_steps=1", "eval.patience=2", config=config).attempts == 1
    assert train("eval.every_steps=1", "eval.patience=4", config=config).best_step == 8


@pytest.mark.usefixtures("corpus")
def test_no_epochs_saves_and_scores_the_first_weights_and_leaves_the_schedule_open():
    settings = ["optimizer.schedule=cosine", "eval.final_splits=[train,test]"]
    status = train(*settings, "train.epochs=0")
    assert (status.state, status.checkpoint_step) == ("finished", 0)
    assert status.metrics["train_eval/loss"] == raytrain.eval("run", split="train")["loss"]
    assert status.metrics["train_eval/loss"] == pytest.approx(math.log(13), abs=0.05)
    resumed = train(*settings, "train.steps=4")
    assert resumed.weights_sha256 == train(*settings, "train.steps=4", "run.dir=unbroken").weights_sha256
