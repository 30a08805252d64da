"""What trains in a plain DDP script trains here to the same result, and resumes to the same bits."""

import copy
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch

import raytrain
from raytrain.engine.checkpoint.trained import open_trained
from raytrain.rng import CPU, reseed
from raytrain.runs.folder import RunFolder
from tests.support import oddities
from tests.support.oddities import SLICES, STEPS, config_of
from tests.support.ranks import call_on
from tests.support.runs import curve, entries, stored, warnings

MODELS = ["ExtraState", "RotaryCache", "MemoryBank", "OddBuffers", "Lazy", "SparseEmbedding", "Fourier"]
MODELS += ["Parametrized", "Checkpointed", "Experts", "MomentumEncoder", "Rescaled"]
CASES = [(model, "Fit") for model in MODELS]
CASES += [("Plain", task) for task in ("LearntLoss", "Baseline", "Thawing", "Ignoring")]
CASES += [("Checkpointed", "TwoParts")]


def train(model, task, run, *overrides):
    config = config_of(getattr(oddities, model), getattr(oddities, task))
    return raytrain.train(config, f"run.dir={run}", *overrides, quiet=True)


def plain_script(task, settings):
    """Each slice runs on a replica of the task, as on a rank of DDP, and the first replica's state is kept."""
    phases = {phase.name: list(phase.module.parameters()) for phase in task.phases()}
    if hasattr(task, "own_parameters"):
        phases["main"] += task.own_parameters()
    optimizers = {
        name: torch.optim.SGD(parameters, settings["lr"], 0.9, weight_decay=settings["weight_decay"])
        for name, parameters in phases.items()
    }
    for step in range(STEPS):
        for number, (name, parameters) in enumerate(phases.items()):
            task.model.zero_grad()
            optimizers[name].zero_grad()
            replicas = [task, *(copy.deepcopy(task) for _ in range(SLICES - 1))]
            count = 0
            for index, replica in enumerate(replicas):
                reseed(CPU, 0, step, name, 0, index)
                loss = replica.loss(raytrain.Slice([torch.arange(12 // SLICES)]))
                if loss.count:
                    loss.total.backward()
                    count += loss.count
            for replica in replicas[1:]:
                twins = [*replica.phases()[number].module.parameters(), *getattr(replica, "own_parameters", list)()]
                for parameter, twin in zip(parameters, twins, strict=True):
                    if twin.grad is not None:
                        parameter.grad = twin.grad if parameter.grad is None else parameter.grad + twin.grad
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.grad /= count
            optimizers[name].step()
        with torch.no_grad():
            task.after_step(step + 1)


def opened(run):
    return open_trained(RunFolder.open(run), "latest", [], True, print)


def state_of(trained):
    state = trained.task.model.state_dict() | trained.mutable.root.held_state_dict() | trained.task.state_dict()
    if extra := state.pop("_extra_state", None):
        state |= {**extra, "recent": torch.tensor(extra["recent"])}
    return state


@pytest.mark.parametrize(("model", "task"), CASES)
def test_it_ends_where_a_plain_script_does(model, task):
    train(model, task, "start", "train.steps=0")
    train(model, task, "run")
    with opened("start") as plain, opened("run") as ours:
        plain.task.model.train()
        getattr(plain.task, "projection", plain.task.model).train()
        plain_script(plain.task, config_of(getattr(oddities, model), oddities.Fit)["optimizer"])
        torch.testing.assert_close(state_of(ours), state_of(plain), rtol=1e-4, atol=1e-5)
    assert warnings() == ""


def train_all(steps):
    for model, task in CASES:
        train(model, task, f"{model}-{task}", f"train.steps={steps}", "cluster.launcher=torchrun")


def test_each_resumes_on_other_workers_to_the_same_bits_and_curves(monkeypatch):
    call_on(3, partial(train_all, 3))
    monkeypatch.setenv("RAYTRAIN_SHARED_MEMORY", "0")
    call_on(2, partial(train_all, STEPS))
    for model, task in CASES:
        run = f"{model}-{task}"
        unbroken = train(model, task, f"unbroken-{run}")
        assert raytrain.status(run).weights_sha256 == unbroken.weights_sha256, run
        assert curve("train/loss", run) == curve("train/loss", f"unbroken-{run}"), run
        assert curve("valid/loss", f"unbroken-{run}").items() <= curve("valid/loss", run).items(), run


def test_a_lazy_batch_norm_has_seen_no_rows_at_step_0():
    train("Lazy", "Fit", "run", "train.steps=0")
    assert (stored()["1.num_batches_tracked"], stored()["1.running_mean"].tolist()) == (0, [0] * 5)


def test_the_models_file_holds_the_model_alone():
    train("Plain", "LearntLoss", "run")
    assert stored().keys() == oddities.Plain().state_dict().keys()
    assert {"task.log_variance", "task.weights.scale"} <= stored("task.safetensors").keys()
    (frozen,) = Path("run/frozen").glob("*.safetensors")
    assert "task/teacher.weight" in safetensors.torch.load_file(frozen)


def test_the_first_line_counts_what_a_task_trains_among_the_parameters():
    train("Plain", "LearntLoss", "run")
    task = oddities.LearntLoss(oddities.Plain())
    parameters = [*task.model.parameters(), *task.own_parameters()]
    count = sum(parameter.numel() for parameter in parameters)
    assert f": {count:,} parameters" in next(entry.text for entry in entries("run") if entry.kind == "started")


def test_what_a_task_holds_can_be_frozen_by_its_name():
    train("Plain", "LearntLoss", "run", "optimizer.freeze=task.log_variance")
    held = stored("task.safetensors")
    assert held["task.log_variance"] == 0
    assert held["task.weights.scale"].ne(1).all()


@pytest.mark.parametrize(("model", "task"), [("ExtraState", "Baseline"), ("MemoryBank", "LearntLoss")])
def test_a_fork_and_an_evaluation_have_all_the_state(model, task):
    unbroken = train(model, task, "unbroken")
    train(model, task, "run", "train.steps=2")
    assert train(model, task, "fork", "init={source: run, fork: true}").weights_sha256 == unbroken.weights_sha256
    scores = raytrain.eval("unbroken", split="valid", checkpoint="latest", trust=True)
    assert scores["loss"] == unbroken.metrics["valid/loss"]


@pytest.mark.parametrize("model", ["ExtraState", "OddBuffers", "Lazy", "Fourier"])
def test_an_export_starts_a_new_run_with_the_same_weights(model):
    trained = train(model, "Fit", "run", "train.steps=2")
    raytrain.export("run", "out.safetensors", checkpoint="latest")
    assert train(model, "Fit", "new", "init=out.safetensors", "train.steps=0").weights_sha256 == trained.weights_sha256


class Exploding(oddities.Baseline):
    def loss(self, rows):
        loss = super().loss(rows)
        return raytrain.Loss(loss.total * (torch.nan if rows.step == 2 else 1), loss.count)

    def after_step(self, step):
        pass


@pytest.mark.parametrize("model", ["ExtraState", "MemoryBank", "MomentumEncoder"])
def test_a_skipped_update_takes_back_what_its_forward_pass_changed(model):
    config = config_of(getattr(oddities, model), Exploding)
    before = raytrain.train(config, "run.dir=run", "train.steps=2")
    task_file = stored("task.safetensors")
    assert raytrain.train(config, "run.dir=run", "train.steps=3").weights_sha256 == before.weights_sha256
    torch.testing.assert_close(stored("task.safetensors"), task_file, rtol=0, atol=0)
