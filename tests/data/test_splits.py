"""Which files each split gets. Held-out ones are never trained on."""

import json
from pathlib import Path

import pytest

import raytrain

# No two sets of these files have the same number of records.
RECORDS = {"train": 1, "valid": 2, "test": 4, "extra": 8}


def write(*names, folder="data"):
    for name in names:
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        count = next(count for word, count in RECORDS.items() if word in name)
        path.write_text("".join(json.dumps({"text": f"{name} {n}"}) + "\n" for n in range(count)))


def documents(**names):
    splits = raytrain.prepare({"data": {**names, "valid_fraction": 0, "tokenizer": "byte"}})["splits"]
    return {split: counts["documents"] for split, counts in splits.items()}


@pytest.mark.parametrize("train", ["data", "data/*.jsonl", "data/**/*.jsonl", "link"])
def test_a_held_out_file_is_left_out_of_the_training_folder_or_glob(train, capsys):
    write("train.jsonl", "extra.jsonl", "a_valid.jsonl", "b_test.jsonl")
    Path("link").symlink_to("data")
    found = documents(train=train, valid="./data/a_valid.jsonl", test="data/b_*")
    assert found == {"train": 9, "valid": 2, "test": 4}
    assert "data.train leaves out" in capsys.readouterr().err


def test_a_file_goes_to_the_name_that_singles_it_out_and_is_otherwise_held_out():
    write("a_extra.jsonl", "ab_valid.jsonl", "b_valid.jsonl")
    assert documents(train="data/a_extra.jsonl", test="data") == {"train": 8, "test": 4}
    assert documents(train="data/a*", test="data/*b_*") == {"train": 8, "test": 4}


@pytest.mark.parametrize(
    ("train", "held_out"),
    [("data", "data/extra.jsonl"), ("data", "data/"), (["data/extra.jsonl", "train.jsonl"], "data")],
)
def test_the_same_files_for_training_and_testing_are_refused(train, held_out):
    write("extra.jsonl")
    write("train.jsonl", folder=".")
    with pytest.raises(raytrain.InputError, match=r"data\.test has extra\.jsonl, and so has data\.train"):
        documents(train=train, test=held_out)


def test_one_file_that_is_named_twice_is_scored_as_asked(capsys):
    write("extra.jsonl")
    assert documents(train="data/extra.jsonl", valid="data/extra.jsonl") == {"train": 8, "valid": 8}
    assert "not of held-out data" in capsys.readouterr().err


def test_one_folder_serves_every_split_that_its_files_are_named_for():
    write("x.train-00001.jsonl", "x.valid-00000.jsonl", "x.test-00000.jsonl", "extra.jsonl")
    assert documents(train="data") == documents(train="data/*.jsonl") == {"train": 9}
    assert documents(train="data", valid="data", test="data") == {"train": 9, "valid": 2, "test": 4}


def test_a_book_is_no_split():
    write("the night train.jsonl", "a test of faith.jsonl", "extra.jsonl")
    assert documents(train="data") == {"train": 13}


def test_the_same_files_named_another_way_are_not_taken_from_the_cache():
    write("train.jsonl", "test.jsonl")
    assert documents(train="data") == {"train": 1}
    assert documents(train=["data/test.jsonl", "data/train.jsonl"]) == {"train": 5}
