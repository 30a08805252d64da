"""APGD, other libraries' attacks, curves over ε, and where `eval` keeps its figures."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torchattacks
from pyautoattack import AutoAttack
from pyautoattack.autopgd_base import APGDAttack

import raytrain
from raytrain.config.attacks import AttackSettings
from raytrain.tasks.robustness import attack_for
from tests.support.images import IMAGES, coloured
from tests.support.mlflow import only_run
from tests.support.ranks import require_same_bits
from tests.support.runs import cli, refusal, train

pytestmark = pytest.mark.usefixtures("images")
SMALL = {"model": {"kind": "convnet", "width": 4, "hidden": 16}, "optimizer.lr": 0.01, "train.steps": 8}
OWN = """
import torch


def brighten(model, images, labels, epsilon, by=1.0):
    model(images.requires_grad_()).sum().backward()
    print("attacking")
    return images + by * epsilon


def unbounded(model, images, labels):
    return images.flip(1)
"""


def trained():
    train(SMALL, config=IMAGES)
    pixels, labels = map(torch.tensor, coloured(18, 1))  # The validation split.
    return raytrain.load_model("run", "latest"), (pixels.movedim(3, 1) / 255).contiguous(), labels


def robust(**attack):
    return raytrain.eval("run", {"eval.attack": attack}, checkpoint="latest")["robust_accuracy"]


@pytest.mark.parametrize("loss", ["cross_entropy", "dlr"])
@pytest.mark.parametrize(("norm", "epsilon"), [("linf", 0.05), ("l2", 0.4)])
def test_apgd_reaches_the_points_of_its_authors_code(norm, epsilon, loss):
    model, images, labels = trained()
    model, images = model.double(), images.double()
    theirs = APGDAttack(model, 30, norm.capitalize(), eps=epsilon, loss=loss.replace("cross_entropy", "ce"))
    theirs.init_hyperparam(images)
    _, unbroken, best_loss, _ = theirs.attack_single_run(images, labels, images)
    settings = {"kind": "apgd", "norm": norm, "epsilon": epsilon, "loss": loss, "steps": 30, "random_start": False}
    ours = attack_for(AttackSettings.model_validate(settings)).against_labels(model, images, labels)
    assert (model(ours).argmax(1) == labels).equal(unbroken)
    reached = (theirs.dlr_loss if loss == "dlr" else torch.nn.CrossEntropyLoss(reduction="none"))(model(ours), labels)
    torch.testing.assert_close(reached[unbroken], best_loss[unbroken], rtol=2e-3, atol=0)
    assert unbroken.any()


def test_apgd_is_evaluated_with_its_settings():
    model, images, labels = trained()
    attacked = torchattacks.APGD(model, eps=0.2, steps=20)(images, labels)
    expected = (model(attacked).argmax(1) == labels).float().mean().item()
    assert robust(kind="apgd", epsilon=0.2, steps=20) == pytest.approx(expected)
    assert expected < 1
    attack = raytrain.eval("run", "eval.attack={kind: apgd, epsilon: 0.1, steps: 2, loss: dlr}")["attack"]
    assert (attack["steps"], attack["loss"], attack["step_size"]) == (2, "dlr", 0.2)
    assert attack_for(AttackSettings.model_validate({"kind": "apgd", "loss": "dlr"})).uses_dlr


def test_torchattacks_and_autoattack_plug_in():
    model, images, labels = trained()
    args = {"alpha": 0.05, "steps": 9, "random_start": False}
    ours = robust(kind="pgd", epsilon=0.2, step_size=0.05, steps=9, random_start=False)
    assert robust(kind="torchattacks:PGD", epsilon=0.2, args=args) == ours < 1
    assert robust(kind="torchattacks:PGD", epsilon=0.2, args={**args, "alpha": 1e-4}) > ours
    args = {"version": "custom", "attacks": ["apgd-ce"]}
    attacked, _ = AutoAttack(model, eps=0.2, seed=0, **args).run_standard_evaluation(images, labels)
    expected = (model(attacked).argmax(1) == labels).float().mean().item()
    assert robust(kind="pyautoattack:AutoAttack", epsilon=0.2, args=args) == pytest.approx(expected)
    with pytest.raises(raytrain.InputError, match="Set `norm` to its own"):
        robust(kind="torchattacks:FGSM", epsilon=0.3, norm="l2")


def test_an_attack_of_ones_own_is_held_to_epsilon_and_needs_trust_only_if_the_run_names_it():
    Path("own.py").write_text(OWN)
    trained()
    clean = raytrain.eval("run", checkpoint="latest")["accuracy"]
    assert robust(kind="own:unbounded", epsilon=0.1) == clean > robust(kind="own:unbounded", epsilon=1)
    result = cli("eval", "run", "eval.attack={kind: 'own:brighten', epsilon: 0.1}", "--json")
    assert json.loads(result.stdout)["attack"]["kind"] == "own:brighten"
    with pytest.raises(raytrain.InputError, match="changes an image by 0.2"):
        robust(kind="own:brighten", epsilon=0.1, args={"by": 2})
    attacked = {"eval.attack": {"kind": "own:brighten", "epsilon": 0.1}, "eval.every_steps": 2}
    status = train(SMALL, attacked, "run.dir=named", config=IMAGES)
    assert status.weights_sha256 == raytrain.status("run").weights_sha256
    assert raytrain.load_model("named")
    with pytest.raises(raytrain.InputError, match="names the code own:brighten"):
        raytrain.eval("named")


@pytest.mark.parametrize(
    "attack", [{"kind": "apgd", "steps": 3}, {"kind": "torchattacks:FFGSM"}], ids=["apgd", "module"]
)
def test_training_against_it_resumes_with_the_same_bits(attack):
    task = {"kind": "adversarial", "attack": {**attack, "epsilon": 0.1}, "ramp_epochs": 1}
    curve = {"eval.attack": {"epsilon": [0.05, 0.1, 0.3], "steps": 2}}
    status = require_same_bits(SMALL, {"task": task}, curve, config=IMAGES, kill_after=5)
    assert status.metrics["valid/robust_accuracy"] == status.metrics["valid/robust_accuracy/0.1"]


def test_a_list_of_epsilons_gives_a_curve_in_the_journal_and_in_mlflow(mlflow_server):
    train(
        SMALL, {"tracking": {"uri": mlflow_server, "experiment": "curves"}}, "optimizer.average=moving", config=IMAGES
    )
    ended = only_run(mlflow_server, "curves")[1].info.end_time
    attack = "eval.attack={epsilon: [0.3, 0, 51/255], steps: 4, random_start: false}"
    report = json.loads(cli("eval", "run", attack, "--weights", "raw", "--checkpoint", "latest", "--json").stdout)
    alone = [
        raytrain.eval("run", attack, f"eval.attack.epsilon={epsilon}", weights="raw", checkpoint="latest")
        for epsilon in (0, 0.2, 0.3)
    ]
    assert report["curve"] == [
        {"epsilon": each["attack"]["epsilon"], "robust_accuracy": each["robust_accuracy"]} for each in alone
    ]
    assert report["curve"][0]["robust_accuracy"] == report["accuracy"] > report["robust_accuracy"]
    averaged = raytrain.eval("run", checkpoint="latest")
    assert (averaged["weights"], report["weights"]) == ("averaged", "raw")
    assert averaged["loss"] != report["loss"]

    entry = json.loads(Path("run/journal/eval-1.jsonl").read_text().splitlines()[0])
    assert entry["settings"] == {"split": "valid", "weights": "raw", "attack": report["attack"]}
    client, run = only_run(mlflow_server, "curves")
    assert run.data.metrics["eval-1/valid/robust_accuracy/0.2"] == alone[1]["robust_accuracy"]
    assert run.data.metrics["eval-5/valid/loss"] == averaged["loss"]
    assert (run.data.tags["eval-1.attack.epsilon"], run.data.tags["eval-1.weights"]) == ("[0, 0.2, 0.3]", "raw")
    assert (run.info.status, run.info.end_time <= ended) == ("FINISHED", True)
    assert "samples/step-00000008-eval-1-robustness.png" in [
        each.path for each in client.list_artifacts(run.info.run_id, "samples")
    ]
    assert cli("eval", "run", attack).stdout.splitlines()[-4].split() == ["epsilon", "robust_accuracy"]

    shutil.copytree("run", "strangers")
    record = Path("strangers/attempts/0001/attempt.json")
    record.write_text(record.read_text().replace('"machine": "', '"machine": "other-'))
    assert "`raytrain sync strangers` sends these figures" in cli("eval", "strangers").stderr
    assert "eval-7/valid/loss" not in only_run(mlflow_server, "curves")[1].data.metrics


@pytest.mark.parametrize("from_variable", [False, True])
def test_eval_reaches_mlflow_when_no_setting_names_it(workspace, monkeypatch, from_variable):
    uri = f"sqlite:///{workspace}/{'other' if from_variable else 'mlflow'}.db"
    if from_variable:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    train(SMALL, "tracking.uri=null", config=IMAGES)
    loss = raytrain.eval("run")["loss"]
    assert only_run(uri, "raytrain")[1].data.metrics["eval-1/valid/loss"] == loss


def test_eval_from_another_folder_starts_no_database_and_says_how_to_send(workspace, monkeypatch, capsys):
    train(SMALL, "tracking.uri=null", config=IMAGES)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    loss = raytrain.eval("../run")["loss"]
    assert "raytrain sync" in capsys.readouterr().err
    assert not Path("mlflow.db").exists()
    monkeypatch.chdir(workspace)
    raytrain.sync("run")
    assert only_run(f"sqlite:///{workspace}/mlflow.db", "raytrain")[1].data.metrics["eval-1/valid/loss"] == loss


def test_mistakes_are_refused_before_step_1():
    def refused(**settings):
        return refusal(SMALL, settings, config=IMAGES)

    assert "goes in eval.attack.epsilon" in refused(task={"kind": "adversarial", "attack": {"epsilon": [0.1, 0.2]}})
    assert "Use pgd" in refused(
        task={"kind": "adversarial", "loss": "trades", "attack": {"kind": "apgd", "epsilon": 0.1}}
    )
    assert "Did you mean 8/255?" in refused(eval={"attack": {"epsilon": [0.1, 8]}})
    assert "or a list of those" in refused(eval={"attack": {"epsilon": []}})
    assert "cannot be imported" in refused(eval={"attack": {"kind": "absent:Attack", "epsilon": 0.1}})
    custom = {"kind": "torchattacks:PGD", "epsilon": 0.1}
    assert "eval.attack.args do not fit" in refused(eval={"attack": {**custom, "args": {"stepz": 1}}})
    assert "would not be the one that is reported" in refused(eval={"attack": {**custom, "args": {"eps": 1}}})
