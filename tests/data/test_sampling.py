"""A run trains on rows and corpora in the shares that `data.sampling` and `data.weights` ask for."""

from pathlib import Path

import numpy as np
import pytest

from tests.support.probes import probe
from tests.support.runs import LSTM, curve, stored, train

ROWS = 2000
IS_RARE = np.arange(ROWS) % 10 == 0


def mean_in_training(column, data):
    """The column's mean over one epoch."""
    config = {**probe("ColumnMean", "Layers", column=column), "data": {"valid_fraction": 0, **data}}
    train({"train.steps": 1, "train.batch_size": ROWS}, config=config)
    return curve("train/mean")[1]


@pytest.mark.parametrize(("sampling", "share"), [("shuffled", 0.1), ("balanced", 0.5), ({"rare": 27}, 0.75)])
def test_images_are_drawn_by_their_class(sampling, share):
    np.savez("images.npz", images=np.zeros((ROWS, 2, 2, 1), np.uint8), labels=np.where(IS_RARE, "rare", "common"))
    data = {"kind": "images", "train": "images.npz", "sampling": sampling}
    assert mean_in_training("label", data) == pytest.approx(share, abs=0.03)


def test_a_tables_rows_are_drawn_by_their_weight_column():
    np.savez("table.npz", rare=IS_RARE.astype(np.float32), importance=np.where(IS_RARE, 27.0, 1.0))
    data = {"kind": "table", "train": "table.npz", "sampling": "weighted", "weight_column": "importance"}
    assert mean_in_training("rare", data) == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_mix_gives_each_corpus_its_share_of_the_tokens(recurrent):
    Path("first.txt").write_text("ab" * 500)
    Path("second.txt").write_text("c" * 1000)
    config = {
        **LSTM,
        "data": {"train": ["first.txt", "second.txt"], "weights": [1, 3], "tokenizer": "char", "valid_fraction": 0},
        "model": {"kind": "tests.support.probes:TokenCounter", "args": {"recurrent": recurrent}},
        "task": {"window": 6, "sample_tokens": 0},
        "train": {"steps": 4, "batch_size": 8},
    }
    train(config=config)
    seen = stored()["seen"]
    commonest_shares = (seen / seen.sum()).topk(3).values.tolist()
    assert commonest_shares == pytest.approx([3 / 4, 1 / 8, 1 / 8], abs=0.02)
