import copy

import foolbox
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import raytrain
from raytrain.config.attacks import AttackSettings
from raytrain.config.loading import load_config, reset_eval_attack
from raytrain.config.parsing import Origins, parse_overrides
from raytrain.tasks.attacks import Attack
from tests.support.images import IMAGES, as_floats, coloured, image_slice, image_task
from tests.support.ranks import finish_on
from tests.support.runs import curve, stored, train

pytestmark = pytest.mark.usefixtures("images")
SMALL = {"model": {"kind": "convnet", "width": 4, "hidden": 16}, "optimizer.lr": 0.01}


def attack(**values):
    return Attack.of(AttackSettings.model_validate(values))


def adversarial(**task):
    return {"task": {"kind": "adversarial", "attack": {"epsilon": 0.1, "steps": 3, "random_start": False}, **task}}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"kind": "fgsm", "epsilon": 0.2}, foolbox.attacks.FGSM()),
        ({"kind": "fgsm", "epsilon": 1.5, "norm": "l2"}, foolbox.attacks.L2FastGradientAttack()),
        (
            {"epsilon": 0.2, "steps": 9, "step_size": 0.05},
            foolbox.attacks.LinfPGD(abs_stepsize=0.05, steps=9, random_start=False),
        ),
        (
            {"epsilon": 1.5, "norm": "l2", "steps": 9, "step_size": 0.4},
            foolbox.attacks.L2PGD(abs_stepsize=0.4, steps=9, random_start=False),
        ),
    ],
)
def test_attacks_agree_with_foolbox_on_the_same_weights(ours, theirs):
    train(SMALL, "train.steps=8", config=IMAGES)
    model = raytrain.load_model("run", "latest")
    ours = {**ours, "random_start": False}
    pixels, labels = map(torch.tensor, coloured(18, 1))  # The validation split.
    images = pixels.movedim(3, 1) / 255
    _, expected, fooled = theirs(foolbox.PyTorchModel(model, (0, 1)), images, labels, epsilons=ours["epsilon"])
    torch.testing.assert_close(attack(**ours).against_labels(model, images, labels), expected, atol=1e-4, rtol=0)
    scores = raytrain.eval("run", {"eval.attack": ours}, checkpoint="latest")
    assert scores["robust_accuracy"] == pytest.approx(1 - fooled.float().mean().item())
    assert scores["robust_accuracy"] < scores["accuracy"]


@given(st.sampled_from(["fgsm", "pgd"]), st.sampled_from(["linf", "l2"]), st.floats(0, 1), st.integers(1, 2))
def test_an_attack_stays_within_its_ball_and_the_range_of_pixels(kind, norm, epsilon, restarts):
    rows = image_slice()
    chosen = attack(kind=kind, norm=norm, epsilon=epsilon, restarts=restarts, random_start=True)
    attacked = chosen.against_labels(image_task(SMALL).model, as_floats(rows), rows["label"])
    assert 0 <= attacked.min() <= attacked.max() <= 1
    assert (attacked - as_floats(rows)).flatten(1).norm(2 if norm == "l2" else torch.inf, 1).max() <= epsilon + 1e-5


def test_fgsm_with_a_random_start_follows_wong_et_al():
    model = image_task(SMALL).model
    rows = image_slice()
    images = as_floats(rows)
    labels = rows["label"]
    torch.manual_seed(0)
    ours = attack(kind="fgsm", epsilon=0.3, random_start=True).against_labels(model, images, labels)
    torch.manual_seed(0)
    start = (images + torch.empty_like(images).uniform_(-0.3, 0.3)).requires_grad_()
    F.cross_entropy(model(start), labels).backward()
    expected = torch.clamp(start.detach() + 0.375 * start.grad.sign(), images - 0.3, images + 0.3).clamp(0, 1)
    torch.testing.assert_close(ours, expected)


def test_restarts_keep_what_fooled_the_model_and_find_more():
    def model(images):
        mean = images.mean((1, 2, 3)) - 0.5
        return torch.stack([torch.zeros_like(mean), (mean > 0).float() + 0 * mean - 0.5], 1)

    wrapped = torch.nn.Module()
    images = torch.full((400, 1, 2, 2), 0.5)
    labels = torch.zeros(400, dtype=torch.int64)
    wrapped.forward = model
    torch.manual_seed(0)
    for restarts in (1, 3):
        attacked = attack(epsilon=0.1, steps=1, restarts=restarts).against_labels(wrapped, images, labels)
        assert (model(attacked).argmax(1) == 0).float().mean() == pytest.approx(0.5**restarts, abs=0.07)


@pytest.mark.parametrize("method", ["against_labels", "against_prediction"])
def test_an_attack_leaves_modes_statistics_and_gradients_alone(method):
    model = image_task("model.layers=8").model
    rows = image_slice()
    model.blocks[1].eval()
    model(as_floats(rows)).sum().backward()

    def state():
        gradients = {f"{name}.grad": parameter.grad for name, parameter in model.named_parameters()}
        return copy.deepcopy(model.state_dict() | gradients), [module.training for module in model.modules()]

    before = state()
    pgd = attack(epsilon=0.1, steps=3)
    if method == "against_labels":
        pgd.against_labels(model, as_floats(rows), rows["label"])
    else:
        pgd.against_prediction(model, as_floats(rows))
    torch.testing.assert_close(state(), before, atol=0, rtol=0)


def test_two_slices_a_worker_give_the_gradient_of_the_clean_and_attacked_loss_alone():
    settings = {**SMALL, **adversarial(clean_weight=0.25), "optimizer": {"kind": "sgd", "lr": 1}}
    settings |= {
        "data.train": "valid.npz",
        "train.batch_size": 18,
        "train.micro_batch_size": 5,
        "data.valid_fraction": 0,
    }
    train(settings, "run.dir=start", "train.steps=0", config=IMAGES)
    finish_on(2, settings, "train.steps=1", config=IMAGES)
    model = raytrain.load_model("start")
    pixels, labels = map(torch.tensor, coloured(18, 1))
    images = pixels.movedim(3, 1) / 255
    pgd = foolbox.attacks.LinfPGD(abs_stepsize=0.25 / 3, steps=3, random_start=False)
    _, attacked, _ = pgd(foolbox.PyTorchModel(model, (0, 1)), images, labels, epsilons=0.1)
    model.zero_grad()
    (0.25 * F.cross_entropy(model(images), labels) + 0.75 * F.cross_entropy(model(attacked), labels)).backward()
    expected = {name: parameter.data - parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(stored(), expected)


def test_trades_adds_the_divergence_that_its_attack_raises():
    task = image_task(SMALL, adversarial(loss="trades", trades_beta=4))
    rows = image_slice()
    task.model.double().output.weight.data *= 30
    model = task.model.float()
    images = as_floats(rows)

    def divergence(other):
        clean = model(images).softmax(1)
        return (clean * (clean.log() - model(other).log_softmax(1))).sum()

    torch.manual_seed(0)
    loss = task.loss(rows)
    torch.manual_seed(0)
    attacked = (images + 0.001 * torch.randn_like(images)).clamp(0, 1)
    for _ in range(3):
        (gradient,) = torch.autograd.grad(divergence(attacked.requires_grad_()), attacked)
        attacked = torch.clamp(attacked.detach() + 0.25 / 3 * gradient.sign(), images - 0.1, images + 0.1).clamp(0, 1)
    assert divergence(attacked) > 0.05
    expected = F.cross_entropy(model(images), rows["label"], reduction="sum") + 4 * divergence(attacked)
    assert loss.total.item() == pytest.approx(expected.item(), rel=2e-3)


def test_epsilon_ramps_and_the_best_is_picked_under_pgd():
    status = train(
        SMALL, adversarial(ramp_epochs=1, attack={"kind": "fgsm", "epsilon": 0.1}), "eval.every_steps=2", config=IMAGES
    )
    assert list(curve("train/epsilon").values()) == pytest.approx([0.1 * min(1, step / 7) for step in range(14)])
    scores = curve("valid/robust_accuracy")
    assert status.best_step == max(scores, key=scores.get)


def test_the_evaluations_attack_follows_the_tasks_unless_it_is_set():
    config = load_config("mnist-fgsm", ["task.attack.epsilon=8/255", "task.attack.kind=pgd"])
    assert (config.eval.attack.kind, config.eval.attack.epsilon) == ("pgd", 8 / 255)
    assert config.task.attack.step_size is None
    assert load_config(IMAGES, [adversarial(), "task.attack={norm: l2, epsilon: 2}"]).eval.attack.norm == "l2"


@pytest.mark.parametrize(
    ("overrides", "training", "evaluation"),
    [
        ([], 0.375, 0.01),
        (["task.attack={norm: l2, epsilon: 2}"], 1.25 * 2, 2.5 * 2 / 50),
        (["task.attack.epsilon=0.8"], 1.25 * 0.8, 2.5 * 0.8 / 50),
        (["task.attack.epsilon=0.1"], 0.375, 2.5 * 0.1 / 50),
        (["eval.attack.norm=l2"], 0.375, 2.5 * 0.3 / 50),
        (["eval.attack.steps=5"], 0.375, 2.5 * 0.3 / 5),
        (["eval.attack.step_size=0.1", "eval.attack.steps=5"], 0.375, 0.1),
        (["task.attack.epsilon=3/10", "eval.attack.restarts=10"], 0.375, 0.01),
    ],
)
def test_a_step_size_is_inherited_only_by_the_attack_that_it_fits(overrides, training, evaluation):
    extending = {"extends": "mnist-fgsm", **parse_overrides(overrides, Origins())}
    for config in (load_config("mnist-fgsm", overrides), load_config(extending)):
        assert Attack.of(config.task.attack).step_size == pytest.approx(training)
        assert Attack.of(config.eval.attack).step_size == pytest.approx(evaluation)


def test_an_evaluation_attack_that_cannot_reach_its_epsilon_is_refused():
    with pytest.raises(raytrain.InputError, match=r"eval\.attack\.step_size is too small: 50 × 0\.001 cannot reach"):
        load_config("mnist-fgsm", ["eval.attack.step_size=0.001"])


def test_a_stored_step_size_that_cannot_reach_is_derived():
    stored = load_config("mnist-fgsm").stored_values()
    stored["eval"]["attack"] |= {"norm": "l2", "epsilon": 2}
    assert Attack.of(load_config(reset_eval_attack(stored)).eval.attack).step_size == pytest.approx(0.1)


def test_the_attack_is_reported_with_its_score_and_follows_evals_overrides(capsys):
    train(SMALL, adversarial(), "eval.attack={steps: 4, step_size: 0.05}", config=IMAGES)
    assert "The attack on valid: pgd, linf, epsilon 0.1, steps 4 of 0.05, restarts 1" in capsys.readouterr().err
    scores = raytrain.eval("run", "task.attack={norm: l2, epsilon: 4}")
    assert scores["attack"].items() >= {"norm": "l2", "epsilon": 4, "steps": 4, "step_size": 2.5}.items()
    assert scores["robust_accuracy"] < raytrain.eval("run")["robust_accuracy"]
