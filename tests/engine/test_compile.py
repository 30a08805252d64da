"""`train.compile` really compiles, and keeps the promise. All processes share inductor's cache on disk."""

import copy
import math
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from raytrain import Loss, Slice, Task
from raytrain.engine.step.compiling import compile_loss
from tests.support.images import image_slice, image_task
from tests.support.poison import poisoned
from tests.support.probes import Layers, probe
from tests.support.ranks import KillAfter, train_on
from tests.support.runs import curve, stored, train

# An epoch of 13 rows has batches in slices of 2, 2 and 1 rows, and then one in slices of 2 and 1.
SLICES = {"train.batch_size": 5, "train.micro_batch_size": 2}


@pytest.fixture(autouse=True)
def _nothing_compiled_yet():
    torch.compiler.reset()


def test_a_compiled_run_that_is_killed_and_resized_ends_with_the_same_bits():
    config = probe("Introspection", "Layers", samples=13)
    settings = {**SLICES, "model.args.dropout": 0.3, "train.compile": True, "checkpoint.every_steps": 2}
    unbroken = train(settings, "run.dir=unbroken", config=config)
    compiled_shares = list(curve("train/compiled", "unbroken").values())
    assert compiled_shares[:3] == pytest.approx([4 / 5, 4 / 5, 2 / 3])  # Short slices stay eager.

    assert train_on(2, settings, config=config, setup=KillAfter(3)) == [None, None]
    torch.compiler.reset()  # Like a new process, it compiles again, and begins at the epoch's short batch.
    resumed = train(settings, config=config)
    assert (resumed.attempts, resumed.weights_sha256) == (2, unbroken.weights_sha256)
    assert curve("train/loss") == curve("train/loss", "unbroken")
    assert stored().keys() == Layers().state_dict().keys()


def test_a_compile_mode_reaches_torch_and_trains_as_eager_does_within_one_run():
    config = probe("Introspection", "Layers", samples=13)
    train(SLICES, "run.dir=eager", "train.steps=6", config=config)
    train(SLICES, "train.steps=2", config=config)
    with mock.patch("torch.compile", wraps=torch.compile) as compile_spy:
        train(SLICES, "train.steps=4", "train.compile=reduce-overhead", config=config)
    train(SLICES, "train.steps=6", config=config)
    assert {call.kwargs["mode"] for call in compile_spy.call_args_list} == {"reduce-overhead"}
    assert [step for step, share in curve("train/compiled").items() if share] == [3, 4]
    for file in ("model.safetensors", "optimizer.safetensors"):
        torch.testing.assert_close(stored(file), stored(file, "eager"), rtol=1e-4, atol=1e-5)


@pytest.fixture
def graphs():
    """Puts a quick backend in inductor's place. Its `compiled` lists the graphs, and `runs` their calls."""
    record = mock.Mock(compiled=[], runs=[])
    real_compile = torch.compile

    def backend(graph, _):
        record.compiled.append(graph)

        def run(*inputs):
            record.runs.append(graph.code)
            return graph(*inputs)

        return run

    with mock.patch("torch.compile", lambda code, mode, dynamic: real_compile(code, backend=backend, dynamic=dynamic)):
        yield record


def test_a_run_compiles_again_after_a_rollback_and_ends_as_an_eager_one(graphs):
    config = poisoned("Saturating")
    eager = train("train.rollbacks=1", "run.dir=eager", config=config)
    compiled = train("train.rollbacks=1", "train.compile=true", config=config)
    assert (compiled.last_rollback, compiled.weights_sha256) == (eager.last_rollback, eager.weights_sha256)
    assert (compiled.rollbacks, len(graphs.runs)) == (1, 3 * compiled.step)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        self.temperature = 1.0

    def forward(self, x, factor=1):
        return self.layer(x) * self.temperature * factor


class Annealing(Task):
    """Its loss is a formula of the task and the rows. After a step, it changes one attribute if it is asked to."""

    def __init__(self, model, formula, changes=None):
        super().__init__(model)
        self.formula = formula
        self.changes = changes
        self.weight = 1.0
        self.calls = 0

    def loss(self, rows):
        return Loss(self.formula(self, rows).sum(), 1, {"compiled": int(torch.compiler.is_compiling())})

    def after_step(self, step):
        if self.changes:
            setattr(self if self.changes == "weight" else self.model, self.changes, 0.9**step)


def counted(task, rows):
    task.calls += 1
    return task.model(rows.x) * task.calls


def rows_at(step, length=2):
    return Slice({"x": torch.ones(length, 3)}, None, step / 3, step)


@pytest.mark.parametrize(
    ("formula", "changes", "is_one_graph"),
    [
        (lambda task, rows: task.model(rows.x) * min(1, rows.epoch / 2) + rows.step % 2, None, True),
        (lambda task, rows: task.model(rows.x) * math.cos(rows.epoch), None, False),
        (lambda task, rows: task.model(rows.x) * (2 if rows.step > 3 else 1), None, False),
        (lambda task, rows: task.model(rows.x) * (2 if rows.step in {1, 5} else 1), None, False),
        (lambda task, rows: task.model(rows.x, math.exp(-rows.step)), None, False),
        (lambda task, rows: task.model(rows.x) * task.weight, "weight", True),
        (lambda task, rows: task.model(rows.x), "temperature", True),
        (lambda task, rows: task.model(rows.x) * math.cos(rows.epoch), "temperature", False),
        (counted, None, True),
    ],
)
def test_numbers_that_move_compile_nothing_again_and_a_resume_runs_the_same_graphs(
    graphs, formula, changes, is_one_graph
):
    task = Annealing(Tempered(), formula, changes)
    eager = copy.deepcopy(task)
    resumed = copy.deepcopy(task)
    loss = compile_loss(task.loss, True, True, task.model)
    for step in range(12):
        graphs.runs.clear()
        result = loss(rows_at(step))
        assert result.total.item() == pytest.approx(eager.loss(rows_at(step)).total.item(), abs=1e-5)
        assert (len(graphs.runs), result.terms["compiled"]) == (1, is_one_graph)
        task.after_step(step + 1)
        eager.after_step(step + 1)
    assert len(graphs.compiled) <= 2
    assert repr((task.calls, task.weight, task.model.temperature)) == repr(
        (eager.calls, eager.weight, eager.model.temperature)
    )

    resumed_loss = compile_loss(resumed.loss, True, True, resumed.model)
    resumed.after_step(11)
    resumed.calls = max(0, task.calls - 1)
    assert resumed_loss(rows_at(11)).total.equal(result.total)
    assert graphs.runs[1:] == graphs.runs[:1]


def test_slices_of_many_lengths_all_stay_compiled_and_the_run_says_so_once(graphs):
    task = Annealing(nn.Identity(), lambda task, rows: rows.x)
    said = []
    loss = compile_loss(task.loss, True, True, task.model, said.append)
    for length in [*range(1, 11), 1, 10]:
        assert loss(rows_at(0, length)).terms["compiled"]
    assert len(graphs.compiled) == 10
    assert ["Pad to a few lengths" in text for text in said] == [True]


def test_a_checkpoint_in_a_loss_that_runs_as_python_repeats_the_pass_that_it_ran(graphs):
    task = Annealing(
        Tempered(), lambda task, rows: checkpoint(task.model, rows.x, use_reentrant=False) * math.cos(rows.epoch)
    )
    compile_loss(task.loss, True, True, task.model)(rows_at(0)).total.backward()
    assert task.model.layer.bias.grad.tolist() == [2, 2, 2]
    assert not graphs.runs


def test_a_mistake_in_a_compiled_loss_is_raised_as_itself(graphs):
    task = Annealing(Tempered(), lambda task, rows: rows["missing"])
    with pytest.raises(KeyError, match="missing"):
        compile_loss(task.loss, True, True, task.model)(rows_at(0))


def test_an_attacks_ramp_compiles_nothing_again(graphs):
    settings = {"kind": "adversarial", "ramp_epochs": 4, "attack": {"kind": "fgsm", "epsilon": 0.1}}
    task = image_task({"task": settings})
    task.model = nn.Sequential(nn.Flatten(), nn.Linear(8 * 8 * 3, 3))
    loss = compile_loss(task.loss, True, True, task.model)
    counts = []
    for step in range(4):
        assert loss(image_slice(epoch=step / 2)).terms["epsilon"] == pytest.approx(6 * 0.1 * step / 8)
        counts.append(len(graphs.compiled))
    assert 0 < counts[0] == counts[-1]


def test_a_gradient_penalty_runs_outside_the_compiled_graphs(graphs):
    task = image_task({"task": {"kind": "gan", "loss": "wgan_gp"}, "model": {"kind": "dcgan"}})
    compile_loss(task.loss, True, True, task.model)(image_slice()).total.backward()
    assert len(graphs.runs) == 3  # The generator, and the discriminator on real and on fake images.
