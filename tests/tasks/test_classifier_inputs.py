"""The classifier on inputs that are not image files: a Dataset's samples of any kind, and a table's rows."""

import json
from pathlib import Path

import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional as F

import raytrain
from raytrain.tasks.task import Slice
from raytrain.tasks.transforms import mixup
from tests.support.labelled import COUNT, NAMES, VECTORS, X, features, labelled, padded, served, task_of, tokens
from tests.support.own import own
from tests.support.runs import cli, curve, train

OTHER = torch.stack([features(index + 50) for index in range(COUNT)])
IDS = padded(map(tokens, range(COUNT)))
LENGTHS = (IDS > 0).sum(1)
Y = torch.arange(COUNT) % 3


def on_features(model):
    return F.cross_entropy(model(X), Y)


def on_pairs(model):
    return F.cross_entropy(model(X, OTHER), Y)


def on_tokens(model):
    return F.cross_entropy(model(IDS, LENGTHS).logits, Y)


def on_vectors(model):
    return F.binary_cross_entropy_with_logits(model(X), VECTORS)


PLAIN_LOSSES = {
    **{name: (labelled(name), on_features) for name in ("numpy", "tensors", "columns", "names", "indexed", "one_hot")},
    **{name: (labelled(name), on_vectors) for name in ("multi_hot", "bit_lists", "lists", "sets", "joined")},
    **{name: (labelled("tokens", "Bag", name), on_tokens) for name in ("with_lengths", "label_first", "as_keywords")},
    **{name: (labelled(name, "Pair"), on_pairs) for name in ("pair", "nested")},
    "encoding": (labelled("tokens", "Bag", "as_encoding"), on_tokens),
    "padded_classes": (labelled("lists", collate="padding_classes"), on_vectors),
    "other_attribute": (labelled("features", data="Shifted", outputs=3), on_features),
    "spare_outputs": (labelled("features", outputs=7), on_features),
    "one_logit": (
        labelled("bools", outputs=1),
        lambda model: F.binary_cross_entropy_with_logits(model(X), 1.0 * (Y == 0)),
    ),
    "soft": (labelled("soft"), lambda model: F.cross_entropy(model(X), Y, label_smoothing=0.3)),
    "spectrogram": (labelled("spectrogram", dtype="float64"), lambda model: F.cross_entropy(model(-40 * X), Y)),
    "grid": (labelled("grid"), lambda model: F.cross_entropy(model(X > 0), Y)),
    "text": (
        labelled("text", "Reader"),
        lambda model: F.cross_entropy(model([" ".join(map(str, row[row > 0].tolist())) for row in IDS])["logits"], Y),
    ),
}


@pytest.mark.parametrize("name", PLAIN_LOSSES)
def test_a_dataset_trains_and_is_scored_as_in_a_plain_loop(name, monkeypatch):
    monkeypatch.setattr("raytrain.engine.worker.needs_dry_run", lambda _: False)  # It would take most of the time.
    config, plain_loss = PLAIN_LOSSES[name]
    model = task_of(config).model
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = plain_loss(model)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    status = train(config=config)
    assert [*curve("train/loss").values(), status.metrics["valid/loss"]] == pytest.approx(losses, rel=1e-5)


def test_the_label_column_settles_which_number_is_the_class():
    with pytest.raises(raytrain.InputError, match="data.label_column must give .* It may be 1 or 2"):
        raytrain.prepare(labelled("domain"))
    assert len(raytrain.prepare(labelled("domain"), "data.label_column=1")["classes"]) == 3
    assert len(raytrain.prepare(labelled("domain"), "data.label_column=-1")["classes"]) == 2


@pytest.mark.parametrize(
    ("config", "override", "message"),
    [
        (labelled("features"), "task.flip=true", "task.flip is for images"),
        (labelled("grid"), "task.crop_padding=1", "task.crop_padding is for images"),
        (labelled("features"), "eval.attack.epsilon=0.1", "eval.attack needs samples of an image"),
        (labelled("tokens", "Bag", "with_lengths"), "task.mixup=0.2", "task.mixup blends one tensor of floats"),
        (labelled("features"), "model=resnet", "model.kind is resnet, .* Use softmax"),
        (labelled("text"), "model=softmax", "model.kind is softmax, which cannot read"),
        (labelled("features", "Pair"), {}, r"forward takes \(input1, input2\), and the inputs are 1 beside"),
        (labelled("numbers"), {}, "are not all whole numbers"),
        (labelled("heads"), {}, "are lists with repeats"),
        (labelled("masks"), {}, "are not one class, or one list"),
        (labelled("shares"), {}, "data.multi_label must be true"),
        (labelled("lists"), "data.multi_label=false", "data.multi_label is false"),
        (labelled("names"), "data.label_column=lable", "Did you mean label"),
        (labelled("text", "Reader", data="stranger"), {}, "the class 'dog', which training lacks"),
    ],
)
def test_what_cannot_train_is_refused_by_name(config, override, message):
    with pytest.raises(raytrain.InputError, match=message):
        train(override, config=config)
    assert not Path("run").exists()


def test_too_few_logits_are_named():
    with pytest.raises(raytrain.RaytrainError, match="gives 2 logits for a row, and the data has 3 classes"):
        train(config=labelled("features", outputs=2))


def test_soft_labels_are_weighted_and_mixed_as_their_classes_would_be():
    settings = {"task": {"class_weights": {"1": 4}, "label_smoothing": 0.2, "mixup": 0.5}}
    task = task_of(labelled("soft"), settings)
    labels = 0.7 * F.one_hot(Y) + 0.1
    torch.manual_seed(0)
    total = task.loss(Slice({"inputs": {0: X}, "label": labels})).total
    torch.manual_seed(0)
    shares = mixup(X, Y, 0.5)[2][:, None]
    logits = task.model((1 - shares) * X + shares * X.roll(1, 0))
    targets = (1 - shares) * labels + shares * labels.roll(1, 0)
    each = [
        F.cross_entropy(logits, torch.full_like(Y, label), label_smoothing=0.2, reduction="none") for label in range(3)
    ]
    torch.testing.assert_close(total, (torch.stack(each, 1) * targets * torch.tensor([0.5, 2, 0.5])).sum())


def test_flops_are_counted_where_a_row_can_be_made_up():
    assert task_of(labelled("features"), "model=softmax").flops() == 3 * 2 * 4 * 3
    assert task_of(labelled("text", "Reader")).flops() == 0


def table():
    """The town tells the first class from the others, and the size, which is large, tells those apart."""
    towns = ["Bath", "York", "York"]
    lines = [
        f"{5000 + 10 * (index % 3 == 2) + index / 40},{towns[index % 3]},{NAMES[index % 3]}" for index in range(40)
    ]
    Path("t.csv").write_text("\n".join(["size,town,animal", *lines]))
    data = {"kind": "table", "train": "t.csv", "valid": "t.csv", "label_column": "animal"}
    return {**own(), "data": data, "task": {}, "model": "softmax", "optimizer": {"lr": 0.2}}


def test_a_table_is_classified_from_its_raw_columns():
    settings = {"task.class_weights": "balanced", "data.sampling": "balanced"}
    assert train(settings, config=table()).metrics["valid/accuracy"] == 1
    Path("new.csv").write_text("town,size\nYork,5010.5\nBath,5000\nYork,5000\n")
    predictions = raytrain.predict("run", "new.csv")
    assert [(each["row"], each["class"]) for each in predictions] == [(1, "cow"), (2, "ant"), (3, "bee")]
    printed = [line.split()[:4] for line in cli("predict", "run", "new.csv").stdout.splitlines()]
    assert printed == [["new.csv,", "row", row, name] for row, name in [("1", "cow"), ("2", "ant"), ("3", "bee")]]
    answer = served().predict({"size": [5010.5], "town": ["York"]})
    assert json.loads(answer["probabilities"][0]) == pytest.approx(predictions[0]["probabilities"], abs=1e-6)
    Path("test.csv").write_text("size,town,animal\n5010,York,cow\n5000,Bath,bee\n")
    macro_f1 = metrics.f1_score([2, 1], [2, 0], average="macro")
    assert raytrain.eval("run", "data.test=test.csv")["macro_f1"] == pytest.approx(macro_f1)


class Towns(nn.Embedding):
    def __init__(self, categories, class_count):
        super().__init__(len(categories["town"]), class_count)

    def forward(self, town, size):
        return super().forward(town) / size[:, None]


def linear(feature_count, class_count):
    return nn.Sequential(nn.Linear(feature_count, class_count))


def test_a_users_model_gets_a_tables_columns_by_name_or_side_by_side():
    size = torch.tensor([2.0, 3])
    town = torch.tensor([1, 0])
    rows = Slice({"size": size, "town": town, "animal": town})
    for model, inputs in (("Towns", [town, size]), ("linear", [torch.stack([size, town], 1)])):
        task = task_of(table(), f"model={__name__}:{model}")
        torch.testing.assert_close(task.loss(rows).total, F.cross_entropy(task.model(*inputs), town, reduction="sum"))


def test_a_column_of_free_text_is_no_feature():
    config = table()
    Path("t.csv").write_text("review,animal\n" + "".join(f"note {index},{index % 2}\n" for index in range(30)))
    with pytest.raises(raytrain.InputError, match="includes review, .* look like text or ids"):
        raytrain.prepare(config, "data.valid=null")
