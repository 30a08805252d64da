"""Which text is held out when `data.valid` is unset."""

import random
from collections import Counter
from pathlib import Path

import pytest

from raytrain.data.text import holding_out
from tests.support.texts import columns, documents, json_lines, prepare

TEXTS = [f"text number {index} of the corpus" for index in range(200)]
REPEATED = random.Random(0).sample(TEXTS * 2 + TEXTS[:30], 430)


def lines(texts):
    return "".join(f"{text}\n" for text in texts)


def records(texts):
    return json_lines({"id": index, "text": text} for index, text in enumerate(texts))


def held_share(summary):
    counts = [split["tokens"] for split in summary["splits"].values()]
    return counts[1] / sum(counts)


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.jsonl", records(REPEATED), {}),
        ("a.jsonl", records(REPEATED), {"tokenizer": "word"}),
        ("a.csv", lines(["text", *REPEATED]), {"tokenizer": "bpe", "vocabulary_size": 280}),
        ("a.txt", lines(REPEATED), {"document": "line"}),
        ("a.txt", lines(REPEATED), {"tokenizer": "word"}),
        ("a.txt", lines(REPEATED), {"tokenizer": "char"}),
    ],
    ids=["bytes", "words", "csv", "lines", "running-words", "running-characters"],
)
def test_equal_documents_fall_on_one_side_whatever_the_parts(name, content, settings):
    summary = prepare(name, content, valid_fraction=0.1, **settings)
    train = documents(summary)
    valid = documents(summary, "valid")
    assert not set(train) & set(valid)
    assert Counter(train + valid) == Counter(REPEATED)
    assert 0.09 < held_share(summary) < 0.101
    parts = prepare(name, valid_fraction=0.1, part_mb=0.002, shard_mb=0.0005, dir="parts", **settings)
    assert parts["fingerprint"] == summary["fingerprint"]


def test_a_copy_far_from_the_end_is_found(monkeypatch):
    monkeypatch.setattr(holding_out, "_MIN_SEARCHED_TOKENS", 1)
    summary = prepare("a.jsonl", records([TEXTS[-1], *TEXTS]), valid_fraction=0.05, shard_mb=0.001)
    assert documents(summary, "valid") == [TEXTS[-1], *TEXTS[-8:]]


def test_without_copies_the_end_is_held_out_to_the_token():
    whole = columns(prepare("a.jsonl", records([TEXTS[0], *TEXTS])))["tokens"].tolist()
    summary = prepare("a.jsonl", valid_fraction=0.5, valid_limit=100)
    assert columns(summary, "valid")["tokens"].tolist() == whole[-100:]


@pytest.mark.parametrize("tokenizer", ["word", "byte"])
@pytest.mark.parametrize("part_mb", [32, 0.0005])
def test_running_text_that_is_given_twice_is_cut_at_the_same_place(tokenizer, part_mb):
    words = [f"w{index:03d}" for index in range(500)]
    Path("copy.txt").write_text(lines(words))
    settings = {"tokenizer": tokenizer, "part_mb": part_mb, "valid_fraction": 0.1}
    summary = prepare("a.txt", lines(words), train=["a.txt", "copy.txt"], **settings)
    assert " ".join(documents(summary, "valid")).count("w499") == 2
    assert not set(" ".join(documents(summary)).split()) & set(words[-49:])
    assert held_share(summary) == pytest.approx(0.1, abs=0.001)


def test_a_document_that_two_corpora_of_a_mix_share_falls_on_one_side():
    Path("b.jsonl").write_text(records(TEXTS[:80:-1]))
    summary = prepare("a.jsonl", records(TEXTS), train=["a.jsonl", "b.jsonl"], weights=[1, 1], valid_fraction=0.1)
    assert not set(documents(summary)) & set(documents(summary, "valid"))
    assert len(documents(summary) + documents(summary, "valid")) == 319


def test_the_lines_that_running_text_repeats_stay_where_they_are():
    play = [line for text in TEXTS for line in ("KING:", text, "and so the refrain goes")]
    summary = prepare("a.txt", lines(play[:-1]), tokenizer="char", valid_fraction=0.1)
    assert documents(summary, "valid")[1:] == play[:-1][1 - len(documents(summary, "valid")) :]


def test_one_very_common_document_does_not_make_up_the_validation():
    summary = prepare("a.jsonl", records([*TEXTS, *["[deleted]"] * 100]), valid_fraction=0.1)
    assert set(documents(summary, "valid")) <= set(TEXTS)


def test_documents_that_are_all_equal_leave_nothing_to_hold_out(capsys):
    assert list(prepare("a.jsonl", records(TEXTS[:1] * 50), valid_fraction=0.1)["splits"]) == ["train"]
    assert "There is no validation" in capsys.readouterr().err
    summary = prepare("a.jsonl", records(TEXTS[:3] * 50), valid_fraction=0.1)
    assert list(Counter(documents(summary, "valid")).values()) == [50]


def test_the_demo_holds_out_the_end_of_its_text():
    whole = columns(prepare("builtin:python-docs", tokenizer="char"))["tokens"].tolist()
    held = columns(prepare("builtin:python-docs", tokenizer="char", valid_fraction=0.05), "valid")["tokens"].tolist()
    assert held == whole[-len(held) :]
