"""Prepared data of every released format opens whole, and the same input still gets its fingerprint."""

from pathlib import Path

import numpy as np
import pytest

import raytrain
from raytrain.config.loading import load_config
from raytrain.data.prepared.dataset import Dataset
from raytrain.storage.location import Location
from raytrain.user_dataset.loaders import loaders_for
from raytrain.user_dataset.loading import Request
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


@pytest.mark.parametrize(("kind", "file"), [("webdataset", "rows.tar"), ("parquet", "rows.parquet")])
def test_an_index_of_data_in_place_reads_its_files_and_they_still_get_its_fingerprint(kind, file):
    """A resume finds its files by counting them again, so another fingerprint would lock a run out."""
    fixtures = ROOT / "tests/fixtures/in-place"
    data = {"kind": kind, "train": str(fixtures / file), "valid_fraction": 0, "collate": "builtins:list"}
    config = load_config({"data": data, "task": "tests.support.own:Separating"})
    dataset = Dataset.open(Location.of(fixtures / "prepared" / raytrain.prepare(config.values())["fingerprint"]))
    dataset.sources = [data["train"]]
    request = Request(dataset.splits["train"].take(np.arange(2)), (0, 0), 0)
    (samples,) = loaders_for(config, dataset, ["train"])["train"].load([request])
    assert [(sample["txt"], sample["cls"]) for sample in samples] == [("York", 1), ("Bath", 0)]
