"""Texts with classes, numbers or targets: finding their columns, and tokenizing them as transformers does."""

from pathlib import Path

import pandas as pd
import pytest

import raytrain
from tests.support.finetuning import TEXTS, prepared, write_rows, write_tokenizer
from tests.support.runs import shared_data

WORDS = {"model.kind": "sentence_lstm", "data.valid_fraction": 0}
REVIEWS = [(f"review number {number}, of a film", ("bad", "good")[number % 2]) for number in range(8)]


def read(name, *overrides):
    return prepared(TEXTS, WORDS, {"data.train": str(name)}, *overrides)


@pytest.mark.parametrize(
    ("name", "task", "texts", "answer", "rows"),
    [
        ("sst2-dev.tsv.gz", "classifier", ["sentence"], "label", 872),
        ("stsb-dev.csv.gz", "regression", ["0", "1"], "2", 1500),
        ("sick-trial.tsv.gz", "regression", ["sentence_A", "sentence_B"], "relatedness_score", 500),
        ("sick-trial.tsv.gz", "classifier", ["sentence_A", "sentence_B"], "entailment_judgment", 500),
    ],
)
def test_the_columns_of_a_published_file_are_found(name, task, texts, answer, rows):
    summary, _, _ = read(shared_data(f"finetune/{name}"), f"task.kind={task}")
    assert (summary["text_columns"], summary["answer_column"]) == (texts, answer)
    assert summary["splits"]["train"]["examples"] == rows


def test_a_file_gives_the_same_rows_however_it_is_saved():
    frame = pd.DataFrame(REVIEWS, columns=["Review", "Verdict"])
    frame.to_csv("plain.csv", index=False)
    frame.to_csv("indexed.csv")
    frame.to_csv("excel.csv", index=False, sep=";", encoding="utf-8-sig", lineterminator="\r\n")
    frame.to_csv("bare.csv", index=False, header=False)
    frame.to_parquet("a.parquet")
    frame.to_json("a.jsonl", orient="records", lines=True)
    for name in ("plain.csv", "indexed.csv", "excel.csv", "bare.csv", "a.parquet", "a.jsonl"):
        _, schema, rows = read(name)
        texts = [schema.tokenizer.decode(tokens) for tokens in rows["tokens"]]
        assert list(zip(texts, [schema.classes[label] for label in rows["label"]], strict=True)) == REVIEWS, name


def test_a_header_that_reads_like_a_sentence_is_still_a_header():
    pd.DataFrame(REVIEWS, columns=["What did you think of it?", "Would you see it again?"]).to_csv("a.csv", index=False)
    assert read("a.csv")[0]["classes"] == ["bad", "good"]


def test_pairs_are_joined_cut_and_padded_as_transformers_does():
    import transformers

    write_tokenizer(pad_token="<pad>", model_input_names=["input_ids", "token_type_ids", "attention_mask"])
    pairs = [("the cat " * 9, "a dog"), ("an owl", "at night")]
    write_rows("a.jsonl", [{"premise": a, "hypothesis": b, "label": index} for index, (a, b) in enumerate(pairs)])
    summary, schema, rows = prepared(TEXTS, "data.train=a.jsonl", "data.valid_fraction=0", "data.max_length=12")
    tokenizer = transformers.AutoTokenizer.from_pretrained("tiny")
    expected = tokenizer(*map(list, zip(*pairs, strict=True)), padding=True, truncation=True, max_length=12)
    assert {name: column.tolist() for name, column in schema.collation()(rows).items()} == {
        **expected,
        "labels": [0, 1],
    }
    assert summary["splits"]["train"]["cut"] == 1


def test_labels_follow_the_rules_of_tables(capsys):
    labels = [2, "2.0", -1, 10, 0]
    _, schema, rows = read(write_rows("a.jsonl", [{"text": f"a {label}", "label": label} for label in labels]))
    assert (schema.classes, rows["label"].tolist()) == (["0", "2", "10"], [1, 1, 2, 0])
    assert "Left 1 rows out of data.train" in capsys.readouterr().err
    several = [{"text": "a b", "labels": ["cat", "dog"]}, {"text": "c", "labels": []}, {"text": "d", "labels": ["dog"]}]
    assert read(write_rows("b.jsonl", several))[2]["label"].tolist() == [[1, 1], [0, 0], [0, 1]]


def test_a_number_may_have_a_decimal_comma():
    Path("a.csv").write_text("text;score\nthe cat;1,5\nthe dog;-2\n")
    assert read("a.csv", "task.kind=regression")[2]["label"].tolist() == [1.5, -2]


@pytest.mark.parametrize(
    ("content", "overrides", "message"),
    [
        ("text,label\na b,x\nc d,\n", [], r"a\.csv:3: its label is empty"),
        ("text,score\na b,1\nc d,high\n", ["task.kind=regression"], r"a\.csv:3: its score is 'high'"),
        ("text,score\na b,1\nc d,nan\n", ["task.kind=regression"], r"a\.csv:3: its score is 'nan'"),
        ("text,label\na b,x\n", ["data.text_column=txet"], "has no such column. Did you mean text"),
        ("text,kind,mood\n" + "a b,x,y\n" * 4, [], "Set data.label_column to one of kind, mood"),
        ("p,q,r,label\na b,c d,e f,x\n", [], "Set data.text_column to one of p, q, r"),
        ("text,label\n" + "".join(f"a b,{n}.5\n" for n in range(20)), [], "Set task.kind=regression"),
        ("text,label\n", [], "has no rows"),
        ("text,label\na b,x\n", ["task.kind=lm"], "data.kind must be tokens or chat"),
    ],
)
def test_a_mistake_is_explained(content, overrides, message):
    Path("a.csv").write_text(content)
    with pytest.raises(raytrain.InputError, match=message):
        read("a.csv", *overrides)
