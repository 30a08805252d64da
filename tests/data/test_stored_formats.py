"""Prepared data of every released format opens whole, and the same input still gets its fingerprint."""

from pathlib import Path

import numpy as np
import pytest

import raytrain
from raytrain.data.prepared.dataset import Dataset
from raytrain.storage.location import Location
from tests.support.runs import ROOT

TEMPLATE = {"train": "rows.csv", "template": "{town}:{age}", "loss_on": "age", "tokenizer": "byte"}
KINDS = {
    "table": ({"kind": "table", "train": "rows.csv"}, {"age": [31, 4], "town": [1, 0]}),
    "template": (
        TEMPLATE,
        {"tokens": [*b"York:31", 256, *b"Bath:4", 256], "trained": [0] * 5 + [1] * 3 + [0] * 5 + [1] * 2},
    ),
    "dataset": ({"kind": "tests.support.own:Points", "args": {"count": 3}}, {"index": [0, 1, 2]}),
}


def prepare(kind):
    Path("rows.csv").write_text("age,town\n31,York\n4,Bath\n")
    task = "lm" if kind == "template" else "tests.support.own:Separating"
    return raytrain.prepare({"data": {**KINDS[kind][0], "valid_fraction": 0}, "task": task})


@pytest.mark.parametrize("kind", KINDS)
def test_format_1(kind):
    folder = ROOT / "tests/fixtures/format-1/prepared" / prepare(kind)["fingerprint"]
    split = Dataset.open(Location.of(folder)).splits["train"]
    _, expected = KINDS[kind]
    rows = split.take(np.arange(len(split)))
    assert {name: rows[name].tolist() for name in expected} == expected
