"""A task of the user's gets from each kind of data what docs/own-code.md says."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import batches
from tests.support.runs import curve, stored, train, write_corpus

USERS = batches.__name__
CONFIG = {
    "run": {"dir": "run"},
    "model": f"{USERS}:scale",
    "task": f"{USERS}:Describing",
    "train": {"steps": 1, "batch_size": 4},
    "log": {"every_steps": 1},
    "cluster": {"launcher": "local", "gpus_per_worker": 0},
    "tracking": {"uri": "none"},
}


def text():
    write_corpus(".")
    return {"train": "train.txt", "valid": "valid.txt"}, {"tokens": ["torch.uint8", []]}


def images():
    np.savez("images.npz", images=np.full((4, 6, 8, 3), 255, np.uint8), labels=[0, 1, 0, 1])
    data = {"kind": "images", "train": "images.npz", "valid": "images.npz"}
    return data, {"image": ["torch.uint8", [6, 8, 3], 255], "label": ["torch.int32", [], 1]}


def table():
    Path("table.csv").write_text("age,dose,town,ill\n" + "30,0.5,Bath,no\n40,1.5,York,yes\n" * 2)
    columns = {"features": ["age", "dose"], "town": "town"}
    data = {"kind": "table", "train": "table.csv", "valid": "table.csv", "columns": columns, "label_column": "ill"}
    return data, {"features": ["torch.float32", [2], 40], "town": ["torch.int64", [], 1], "ill": ["torch.int64", [], 1]}


def dataset():
    data = {"kind": f"{USERS}:tagged_points", "valid": {}}
    return data, {"features": ["torch.float32", [3]], "labels": ["torch.int64", []]}


@pytest.mark.parametrize("kind", [text, images, table, dataset])
def test_training_and_evaluation_get_the_documented_columns(kind):
    data, expected = kind()
    train(config={**CONFIG, "data": data})
    for split in ("train", "valid"):
        columns = json.loads(Path(f"{split}.json").read_text())
        assert {key: facts[: len(expected[key])] for key, facts in columns.items()} == expected


@pytest.mark.parametrize("count_on_host", [False, True])
def test_a_collates_own_dict_with_slices_that_have_no_label_trains_as_one_whole_batch_does(count_on_host):
    settings = {
        "data": {"kind": f"{USERS}:tagged_points", "collate": f"{USERS}:Tagged", "valid_fraction": 0},
        "model": f"{USERS}:Tagger",
        "task": {"kind": f"{USERS}:Tagging", "args": {"count_on_host": count_on_host}},
        "optimizer": {"kind": "sgd", "lr": 0.1, "momentum": 0},
        "train": {"steps": 2, "batch_size": 7, "micro_batch_size": 2},
    }
    train(config=CONFIG | settings)

    model = batches.Tagger()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    losses = []
    for _ in range(2):
        optimizer.zero_grad()
        loss = model(**batches.Tagged(batches.tagged_points()))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert list(curve("train/loss").values()) == pytest.approx(losses)
    torch.testing.assert_close(stored(), dict(model.state_dict()))
