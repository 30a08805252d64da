"""`raytrain predict`, over every kind of input and into every format."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import raytrain
from raytrain.storage.location import Location
from tests.support.finetuning import TEXTS, write_files
from tests.support.images import COLOURS, IMAGES, coloured
from tests.support.runs import cli, train
from tests.support.serving import TABLE, write_photos, write_table
from tests.support.shards import SHARDS, write_tars

READERS = {"csv": pd.read_csv, "jsonl": lambda path: pd.read_json(path, lines=True), "parquet": pd.read_parquet}


@pytest.fixture
def classifier(images):
    train({"model": "softmax", "optimizer.lr": 0.05, "train.steps": 20}, config=IMAGES)


@pytest.mark.usefixtures("classifier")
@pytest.mark.parametrize("format", READERS)
def test_a_bad_image_gets_a_row_that_says_why(format):
    write_photos(6)
    Path("photos/000.png").write_bytes(b"")
    Path("photos/003.png").write_bytes(Path("photos/003.png").read_bytes()[:60])
    Path("photos/004.png").rename(os.fsdecode(b'photos/004 "a,\n\xff.png'))
    Path("photos/009.png").symlink_to("gone.png")
    Path("photos/._001.png").write_bytes(b"macOS")
    result = cli("predict", "run", "photos", "--out", f"out.{format}", "--top", "2", "--json")
    assert json.loads(result.stdout) == {"path": f"out.{format}", "rows": 7, "errors": 3}
    assert "3 of 7 inputs have an error" in result.stderr
    rows = READERS[format](f"out.{format}")
    assert list(rows) == ["file", "class", "probability", "probabilities", "error"]
    assert rows["class"].fillna("").tolist() == ["", "green", "red", "", "green", "red", ""]
    assert rows["error"].notna().tolist() == rows["class"].isna().tolist()
    assert "Cannot read the image photos/003.png" in rows["error"][3]
    assert rows["file"][4] == 'photos/004 "a,\n\\udcff.png'
    ranking = dict(json.loads(rows["probabilities"][1]) if format == "csv" else rows["probabilities"][1])
    assert (len(ranking), ranking["green"]) == (2, pytest.approx(rows["probability"][1]))
    assert "exists" in cli("predict", "run", "photos", "--out", f"out.{format}").stderr


@pytest.mark.usefixtures("classifier")
def test_workers_give_the_rows_of_one_process_in_order_from_s3_too(bucket):
    write_photos(45)
    Path("photos/031.png").write_text("not an image")
    for file in Path("photos").iterdir():
        Location(f"{bucket}/{file}").upload(file)
    alone = raytrain.predict("run", "photos", batch_size=4, workers=1)
    assert [row.get("class") for row in alone] == [
        None if number == 31 else COLOURS[number % 3] for number in range(45)
    ]
    assert raytrain.predict("run", "photos", batch_size=4, workers=3) == alone
    raytrain.predict("run", f"{bucket}/photos", out=f"{bucket}/out.jsonl", batch_size=4, workers=2)
    remote = [json.loads(line) for line in Location(f"{bucket}/out.jsonl").read().splitlines()]
    assert [row["probability"] for row in remote] == [row.get("probability") for row in alone]
    assert remote[0]["file"] == f"{bucket}/photos/000.png"


@pytest.mark.usefixtures("classifier")
def test_images_may_stand_in_a_table_or_be_listed_there():
    write_photos(3, "set/photos")
    Path("set/list.csv").write_text("id;path\n007;photos/002.png\n8;photos/absent.png\n9;\n")
    contents = [{"bytes": file.read_bytes(), "path": None} for file in sorted(Path("set/photos").iterdir())]
    pd.DataFrame({"id": [1, 2, 3], "image": contents}).to_parquet("set/all.parquet")
    rows = raytrain.predict("run", "set/list.csv", "set/all.parquet", "valid.npz", keep=[])
    assert [row.get("class") for row in rows] == ["red", None, None, *COLOURS * 7]
    assert "set/list.csv:4: no cell holds an image" in rows[2]["error"]
    raytrain.predict("run", "set/list.csv", "set/all.parquet", keep=["id"], out="out.parquet")
    assert pd.read_parquet("out.parquet")["id"].tolist() == ["007", "8", "9", "1", "2", "3"]


def test_a_tables_bad_rows_keep_their_places():
    write_table()
    train("train.steps=30", "optimizer.lr=0.1", config=TABLE)
    lines = [
        "ID,Colour,size",
        "a,red,9",
        "b,pink,9",
        "c,red,big",
        "d,red",
        "e,red,",
        *[f"f,blue,{n % 10}" for n in range(3000)],
    ]
    Path("new.csv").write_text("\n".join(lines) + "\n", encoding="utf-8-sig")
    Path("other.csv").write_text("size\n1\n")
    rows = raytrain.predict("run", "new.csv", "other.csv", keep=["id"], workers=2)
    assert [row["row"] for row in rows[:-1]] == list(range(1, 3006))
    assert (rows[0]["id"], rows[0]["class"], rows[5]["class"]) == ("a", "large", "small")
    problems = [
        "new.csv:3: the model has never seen 'pink'",
        "new.csv:4: 'big'",
        "new.csv:5: this row has fewer",
        "has no value",
    ]
    assert [problem in row["error"] for problem, row in zip(problems, rows[1:5], strict=True)] == [True] * 4
    assert rows[5]["probability"] == pytest.approx(rows[2995]["probability"])
    assert rows[-1]["error"].startswith("other.csv has no column 'colour'")
    with pytest.raises(raytrain.InputError, match="has no column"):
        raytrain.predict("run", "other.csv", out="none.csv")
    assert list(pd.read_csv("none.csv")) == ["file", "row", "error"]
    Path("marks.csv").write_text("size;colour\n1,5;red\n1.234;red\n")
    with pytest.raises(raytrain.InputError, match="may mark thousands"):
        raytrain.predict("run", "marks.csv")


def test_a_bad_text_gets_its_row():
    write_files()
    train({"model": "sentence_lstm", "data.tokenizer": "word", "train.steps": 1}, config=TEXTS)
    Path("new.jsonl").write_text(
        '{"text": "it purrs"}\n{"text": \n{"words": "it"}\n{"text": [1]}\n{"text": "it purrs"}\n'
    )
    rows = raytrain.predict("run", "new.jsonl")
    assert [(row["row"], "error" in row) for row in rows] == [(1, False), (2, True), (3, True), (4, True), (5, False)]
    assert rows[0]["probability"] == pytest.approx(rows[4]["probability"])


@pytest.mark.usefixtures("images")
def test_a_task_of_ones_own_gives_what_its_predict_returns():
    train("model=softmax", "task=tests.support.serving:Brightness", "data.kind=images", "train.steps=1", config=IMAGES)
    write_photos(3)
    with pytest.raises(raytrain.InputError, match="--trust"):
        raytrain.predict("run", "photos")
    raytrain.predict("run", "photos", out="out.parquet", trust=True)
    rows = pd.read_parquet("out.parquet")
    inputs = torch.tensor(coloured(3, 5)[0]).movedim(3, 1) / 255
    expected = raytrain.load_model("run", trust=True)(inputs).detach()
    np.testing.assert_allclose(np.stack(rows["scores"]), expected, atol=1e-6)
    np.testing.assert_allclose(rows["mean"], inputs.mean((1, 2, 3)), atol=1e-6)
    assert "scores [" in cli("predict", "run", "photos", "--trust").stdout


def test_a_dataset_reads_the_inputs_of_its_run():
    write_photos(30)
    write_photos(12, "new")
    Path("new/004.png").write_text("not an image")
    data = {"kind": "tests.support.serving:Folder", "train": "photos"}
    train({"data": data, "model": "softmax", "optimizer.lr": 0.05, "train.steps": 20}, config=IMAGES)
    rows = raytrain.predict("run", "new", "photos", trust=True, checkpoint="latest", batch_size=2, workers=2)
    assert [row.get("class") for row in rows] == [None if number == 4 else COLOURS[number % 3] for number in range(42)]
    assert rows[4] == {
        "file": "new",
        "row": 5,
        "error": "UnidentifiedImageError: cannot identify image file 'new/004.png'",
    }
    with pytest.raises(raytrain.InputError, match="Only the run's Dataset knows how to read an input"):
        raytrain.predict("run", "absent", trust=True)


def test_a_transform_reads_shards_like_those_of_training():
    write_tars()
    status = train("data.transform=tests.support.shards:Resized", "train.steps=6", config=SHARDS)
    rows = raytrain.predict("run", "shards/valid-0.tar", trust=True, checkpoint="latest", batch_size=5)
    loss = -np.log([row["probabilities"][str(index % 3)] for index, row in enumerate(rows)]).mean()
    assert loss == pytest.approx(status.metrics["valid/loss"], rel=1e-4)


@pytest.mark.usefixtures("classifier")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.npz", "--out", "out.xlsx"], "End its name with .csv, .jsonl or .parquet"),
        (["absent", "--out", "out.csv"], "finds no file at absent"),
        (["run/journal", "--out", "out.csv"], "No input could be read"),
        (["run/attempts/0001/absent*"], "finds no file"),
        (["train.npz", "--workers", "0"], "Use 1 or more"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    result = cli("predict", "run", *arguments)
    assert (result.returncode, message in result.stderr, "Traceback" in result.stderr) == (2, True, False)
