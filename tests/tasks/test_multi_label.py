"""Several labels for one input: how files write them, the loss, the metrics, and the rest of a run."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn import metrics
from torch.nn import functional as F

import raytrain
from raytrain.config.data import TableSettings
from raytrain.data.batches.rows import row_weights
from raytrain.data.prepared.dataset import Dataset
from raytrain.storage.location import Location
from raytrain.tasks.metrics import average_precision
from raytrain.tasks.task import Slice
from tests.support.images import IMAGES
from tests.support.labelled import NAMES, VECTORS, X, labelled, served, task_of
from tests.support.ranks import require_same_bits
from tests.support.runs import train

ROWS = [[1, 0, 1], [0, 1, 0], [0, 0, 0], [1, 1, 0]]
NUMBERS = ["0", "1", "2"]
LISTED = {**IMAGES, "data": {"train": "labels.csv", "valid_fraction": 0.3}, "model": "softmax"}


def prepared_table(labels, **data):
    pq.write_table(pa.table({"n": range(len(labels)), "label": labels}), "t.parquet")
    data = {"kind": "table", "train": "t.parquet", "label_column": "label", "valid_fraction": 0, **data}
    return Dataset.open(Location.of(raytrain.prepare({"data": data})["dir"]))


def write_listing():
    """Each class lights one colour channel. Returns the images and their labels."""
    generator = np.random.default_rng(0)
    labels = generator.random((40, 3)) < [0.5, 0.3, 0.4]
    images = (generator.integers(0, 150, (40, 2, 2, 3)) + 100 * labels[:, None, None]).astype(np.uint8)
    lines = ["path,label"]
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        Image.fromarray(image).save(f"{index}.png")
        lines.append(f"{index}.png,{';'.join(np.array(NAMES)[label])}")
    Path("labels.csv").write_text("\n".join(lines))
    return images, labels


@pytest.mark.parametrize(
    ("labels", "data", "classes"),
    [
        (["ant;cow", "bee", "", "bee; ant", "-1"], {}, NAMES),
        (["ant|cow", "bee", None, "bee|ant"], {}, NAMES),
        (["ant cow", "bee", "", "bee ant"], {"multi_label": True}, NAMES),
        (["ant, cow", "bee", "", "bee,ant"], {"multi_label": True}, NAMES),
        (['["ant","cow"]', "['bee']", "[]", "[bee, ant]"], {}, NAMES),
        ([["ant", "cow"], ["bee"], [], ["bee", "ant"]], {}, NAMES),
        ([[0, 10], [9], [], [9, 0]], {}, ["0", "9", "10"]),
        (ROWS, {}, NUMBERS),
        (np.array(ROWS, float).tolist(), {}, NUMBERS),
        (["1;0;1", "0;1;0", "0;0;0", "1;1;0"], {}, NUMBERS),
    ],
)
def test_every_way_to_write_several_labels_gives_the_same_vectors(labels, data, classes):
    dataset = prepared_table(labels, **data)
    assert (dataset.schema.classes, dataset.splits["train"].column("label").tolist()) == (classes, ROWS)


def test_images_with_several_labels_are_the_same_from_every_format():
    images, labels = write_listing()
    np.savez("vectors.npz", x=images, y=labels.astype(np.float32))
    columns = {"image": [Path(f"{index}.png").read_bytes() for index in range(40)]}
    columns["labels"] = [np.flatnonzero(label).tolist() for label in labels]
    features = json.dumps({"info": {"features": {"labels": {"feature": {"names": NAMES}}}}})
    pq.write_table(pa.table(columns, metadata={"huggingface": features}), "lists.parquet")
    found = []
    for data in ({"train": "labels.csv"}, {"train": "vectors.npz", "classes": NAMES}, {"train": "lists.parquet"}):
        summary = raytrain.prepare(LISTED, {"data": data})
        splits = Dataset.open(Location.of(summary["dir"])).splits
        found.append([summary["classes"], *(splits[split].column("label").tolist() for split in ("train", "valid"))])
    assert found[0] == found[1] == found[2]
    assert sorted(found[0][1] + found[0][2]) == sorted(labels.tolist())


@pytest.mark.parametrize(
    ("sampling", "expected"), [("balanced", [1 / 2 + 1, 1 / 2, 1, 1 / 2 + 1 / 2]), ({"0": 2, "1": 3}, [2, 3, 1, 6])]
)
def test_a_rows_weight_follows_from_all_of_its_classes(sampling, expected):
    dataset = prepared_table(ROWS)
    weights = row_weights(TableSettings(train="t.parquet", sampling=sampling), dataset.schema, dataset.splits["train"])
    assert weights.tolist() == expected


@pytest.mark.parametrize(("weights", "expected"), [("balanced", [6 / 6, 6 / 6, 8 / 4]), ({"1": 5}, [1.0, 5, 1])])
def test_the_loss_is_torchs_binary_cross_entropy_smoothed_and_weighted(weights, expected):
    task = task_of(labelled("multi_hot"), {"task.class_weights": weights, "task.label_smoothing": 0.2})
    loss = task.loss(Slice({"inputs": {0: X}, "label": VECTORS}))
    plain = F.binary_cross_entropy_with_logits(task.model(X), 0.8 * VECTORS + 0.1, pos_weight=torch.tensor(expected))
    torch.testing.assert_close(loss.total / loss.count, plain)


@pytest.mark.parametrize(("name", "targets"), [("one_hot", torch.eye(3).repeat(4, 1)), ("shares", 0.8 * VECTORS + 0.1)])
def test_one_hot_and_soft_labels_are_separate_answers_when_asked(name, targets):
    status = train("data.multi_label=true", config=labelled(name))
    expected = F.binary_cross_entropy_with_logits(raytrain.load_model("run", "latest", trust=True)(X), targets)
    assert status.metrics["valid/loss"] == pytest.approx(expected.item())


def test_an_images_labels_are_one_class_when_asked():
    write_listing()
    Path("labels.csv").write_text("path,label\n0.png,ant;bee\n1.png,ant\n")
    assert raytrain.prepare(LISTED, "data.multi_label=false")["classes"] == ["ant", "ant;bee"]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans()), min_size=1, max_size=20))
def test_average_precision_is_scikit_learns_with_ties(rows):
    scores, labels = torch.tensor([*rows, (0, True)]).T
    assert average_precision(scores.float(), labels) == pytest.approx(metrics.average_precision_score(labels, scores))


def test_a_run_resumes_exactly_and_scores_as_scikit_learn_does():
    images, labels = write_listing()
    options = {"task": {"mixup": 0.2, "flip": True}, "data.sampling": "balanced", "optimizer.lr": 0.03}
    require_same_bits(options, config=LISTED, kill_after=9)
    with torch.no_grad():
        chances = raytrain.load_model("run")(torch.tensor(images).movedim(3, 1) / 255).sigmoid().numpy()
    expected = {
        "loss": metrics.log_loss(labels.ravel(), chances.ravel()),
        "accuracy": metrics.accuracy_score(labels, chances > 0.5),
        "micro_f1": metrics.f1_score(labels, chances > 0.5, average="micro"),
        "macro_f1": metrics.f1_score(labels, chances > 0.5, average="macro"),
        "mean_average_precision": metrics.average_precision_score(labels, chances),
    }
    scores = raytrain.eval("run", "data.test=labels.csv")
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert scores["mean_average_precision"] > 0.8
    assert max(Path("run/samples").iterdir()).read_text().startswith("class\texamples\tprecision\trecall")

    files = [f"{index}.png" for index in range(8)]
    predicted = [set(np.array(NAMES)[row > 0.5]) for row in chances[:8]]
    assert [set(prediction["classes"]) for prediction in raytrain.predict("run", *files)] == predicted
    answer = served().predict({"image": [Path(file).read_bytes() for file in files]})
    assert [set(json.loads(classes)) for classes in answer["classes"]] == predicted


def test_a_table_is_scored_on_new_combinations_and_not_on_new_classes():
    Path("t.csv").write_text("n,label\n1,ant;bee\n2,cow\n3,ant\n")
    data = {"kind": "table", "train": "t.csv", "label_column": "label", "valid_fraction": 0}
    train("train.steps=1", config={**LISTED, "data": data})
    Path("new.csv").write_text("n,label\n1,cow;ant\n2,\n")
    assert raytrain.eval("run", "data.test=new.csv")["count"] == 2
    Path("new.csv").write_text("n,label\n1,cow;dog\n")
    with pytest.raises(raytrain.InputError, match="new.csv:2: the model has never seen 'dog'"):
        raytrain.eval("run", "data.test=new.csv")


@pytest.mark.parametrize("override", ["eval.attack.epsilon=0.1", {"task": "gan", "model": "dcgan"}])
def test_what_needs_one_class_refuses_several(override):
    write_listing()
    with pytest.raises(raytrain.InputError, match="needs one class for an image, and this data has several"):
        train(override, config=LISTED)
