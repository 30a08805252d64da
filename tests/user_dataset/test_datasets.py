"""Training on a user's own Dataset, with tasks of their own."""

import json
import os
import random
import signal
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import raytrain
from raytrain.data.prepared.dataset import Dataset
from raytrain.engine.checkpoint.saver import Saver
from raytrain.engine.loop import Loop
from raytrain.storage.location import Location
from raytrain.user_dataset import loading
from tests.support.own import Points, own, seen
from tests.support.ranks import finish_on, require_same_bits, train_on
from tests.support.runs import curve, stored, train


@pytest.mark.parametrize(
    ("config", "settings", "then"),
    [
        (own(), {}, {"data.loaders": 2}),
        (own(), {"data.sampling": "balanced", "data.loaders": 1}, {"data.loaders": 0}),
        (own("Ragged"), {}, {"data.loaders": 1}),
        (own(task="Reviewing"), {}, {}),
        (own(task="Remembering"), {}, {}),
    ],
    ids=["loaders", "balanced", "collate", "after-evaluation", "nested-carry"],
)
def test_random_augmentation_resumes_exactly_on_other_workers_and_loaders(config, settings, then):
    require_same_bits(settings, config=config, then=[then])


def test_a_worker_without_a_slice_needs_no_loader():
    require_same_bits("data.loaders=1", "train.micro_batch_size=8", config=own())


def test_each_sample_comes_once_an_epoch_with_new_noise_and_whatever_the_slices(monkeypatch):
    monkeypatch.setattr("raytrain.engine.worker.needs_dry_run", lambda _: False)  # Its slices would be seen too.
    train("train.steps=14", config=own(task="Watching"))
    indices, points = seen()
    assert sorted(indices[:49]) == sorted(indices[49:]) == list(range(49))
    assert len({tuple(point) for point in points}) == 98
    train("train.steps=14", "train.micro_batch_size=5", "run.dir=other", config=own(task="Watching"))
    assert seen() == [indices, points]


@pytest.mark.parametrize(("sampling", "positives"), [("balanced", 1 / 2), ({"1": 18}, 3 / 4), ("weighted", 1 / 2)])
def test_rows_are_drawn_by_their_weights(sampling, positives):
    train(
        {"data.sampling": sampling},
        "train.steps=5",
        "train.batch_size=400",
        "train.micro_batch_size=400",
        config=own(task="Watching", count=2100),
    )
    indices, _ = seen()
    assert np.mean(np.array(indices) % 7 == 0) == pytest.approx(positives, abs=0.04)
    assert (set(indices) == {0, 1}) == (sampling == "weighted")


def test_the_built_in_classifier_takes_a_dataset_of_images():
    config = {**own("Squares"), "task": {"flip": True}, "model": {"kind": "convnet"}, "optimizer": {"lr": 0.01}}
    assert train(config=config).metrics["valid/accuracy"] == 1
    assert raytrain.eval("run", {"data.test": {}}, trust=True)["count"] == 61
    assert raytrain.load_model("run")(torch.rand(2, 3, 8, 8)).shape == (2, 3)


def test_a_gathered_metric_is_scikit_learns_and_the_hook_changes_nothing_off_the_schedule():
    finish_on(2, "train.steps=9", config=own(task="Reviewing"))
    reviews = [json.loads(line) for line in Path("reviews.jsonl").read_text().splitlines()]
    assert [step for step, *_ in reviews] == [7, 9]
    for _, auroc, scores, labels in reviews:
        assert labels == Points("valid").targets
        assert auroc == pytest.approx(roc_auc_score(labels, scores))
    assert 1 <= stored()["reviews"] < 2
    assert curve("train/bias")[9] == stored()["head.bias"].item()
    assert {path.name for path in Path("run/samples").glob("*09*")} == {
        "step-00000009-valid-a-picture.png",
        "step-00000009-valid-words.txt",
    }


@pytest.mark.parametrize("task", ["classifier", "tests.support.own:Separating"])
def test_equal_samples_fall_on_one_side_of_a_hold_out(task):
    Path("twice.py").write_text(
        "import torch\n"
        "def rows():\n"
        "    numbers = torch.arange(200) % 100\n"
        "    return torch.utils.data.TensorDataset(numbers.view(-1, 1, 1, 1) / 100, numbers % 2)\n"
    )
    summary = raytrain.prepare(
        {"data": {"kind": "twice:rows", "valid_fraction": 0.1}, "task": task, "model": "softmax"}
    )
    valid = Dataset.open(Location.of(summary["dir"])).splits["valid"].take(np.arange(20))["index"]
    assert set(Counter(valid % 100).values()) == {2}


def test_auroc_counts_ties_as_half():
    scores, labels = torch.randint(4, (2, 200), generator=torch.Generator().manual_seed(0))
    assert raytrain.auroc(scores, labels > 1) == pytest.approx(roc_auc_score(labels > 1, scores))


def test_carry_is_cleared_each_epoch_and_must_have_its_rows_first():
    train("train.steps=9", config=own(task="Remembering"))
    assert list(curve("train/age").values()) == [0, 1, 2, 3, 4, 5, 6, 0, 1]
    with pytest.raises(raytrain.TrainingError, match=r"carry at 7/0 has the shape \(1, 3, 2\).*rows first"):
        train("task.args.rows_first=false", "run.dir=other", config=own(task="Remembering"))


def signal_the_group_at_step_five(rank):
    os.setpgrp()
    step = Loop.step

    def signalled(loop):
        if loop.progress.step == 4:
            os.killpg(0, signal.SIGTERM)
        step(loop)

    Loop.step = signalled


def save_for_longer_than_the_loaders_grace(rank):
    signal_the_group_at_step_five(rank)
    loading._GRACE_SECONDS = 1
    wait = Saver.wait

    def slowly(saver):
        time.sleep(2)
        wait(saver)

    Saver.wait = slowly


@pytest.mark.parametrize(
    ("loaders", "setup"), [(2, signal_the_group_at_step_five), (1, save_for_longer_than_the_loaders_grace)]
)
def test_a_signal_to_the_whole_group_saves_whether_or_not_the_loaders_last(loaders, setup):
    (result,) = train_on(1, f"data.loaders={loaders}", config=own(), setup=setup)
    assert isinstance(result, raytrain.Interrupted)
    assert raytrain.status("run").checkpoint_step == 5


def test_the_callers_random_numbers_are_left_alone():
    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()

    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    expected = draws()
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    torch.set_rng_state(torch_state)
    train("train.steps=2", config=own())
    assert draws() == expected


def test_a_dataset_of_another_length_is_refused():
    train("train.steps=2", config=own())
    with pytest.raises(raytrain.InputError, match="--allow-change"):
        train(config=own(count=50))
    with pytest.raises(raytrain.InputError, match="its data files have changed"):
        train(config=own(count=50), allow_change=True)
    assert Counter(path.name for path in Path("run/attempts").iterdir()) == {"0001": 1}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.args.count=0", "has no samples"),
        ("data.args.size=3", "data.args do not fit .*unexpected keyword argument 'size'"),
        ("data.collate=absent:collate", "data.collate cannot be imported"),
        ("data.sampling={cat: 2}", "data.sampling.cat is not a class"),
        ("task.kind=gan", "needs samples of an image"),
        ("model.kind=lstm", "cannot read this data"),
    ],
)
def test_a_mistake_is_explained(override, message):
    with pytest.raises(raytrain.InputError, match=message):
        train(override, config=own())
    assert not os.listdir()


def test_check_finds_state_that_a_checkpoint_would_lose_and_writes_nothing():
    found = raytrain.check(own())
    assert (found["sound"], found["parameters"], found["steps_per_epoch"], found["steps"]) == (True, 17, 7, 20)
    assert not raytrain.check(own(task="Forgetful"))["sound"]
    assert not os.listdir()
    train("train.steps=6", config=own())
    assert found["losses"] == list(curve("train/loss").values())
