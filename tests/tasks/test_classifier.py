import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from sklearn import metrics
from torch.nn import functional as F

import raytrain
from raytrain.tasks.transforms import crop_and_flip
from tests.support.images import COLOURS, IMAGES, as_floats, coloured, image_slice, image_task
from tests.support.mlflow import only_run
from tests.support.ranks import finish_on
from tests.support.runs import cli, curve, train

pytestmark = pytest.mark.usefixtures("images")
LINEAR = {"model.kind": "softmax", "optimizer.lr": 0.02}


def test_crops_and_flips_are_exactly_the_possible_ones():
    image = np.arange(1, 25, dtype=np.uint8).reshape(3, 4, 2)
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    crops = [padded[top : top + 3, left : left + 4] for top in range(3) for left in range(3)]
    torch.manual_seed(0)
    for flip, expected in ((False, crops), (True, crops + [crop[:, ::-1] for crop in crops])):
        made = crop_and_flip(torch.tensor(image).expand(400, -1, -1, -1), 1, flip)
        assert {crop.numpy().tobytes() for crop in made} == {crop.tobytes() for crop in expected}


@pytest.mark.parametrize(
    ("weights", "expected"),
    [(None, [1, 1, 1]), ("balanced", [10 / 18, 10 / 9, 10 / 3]), ({"red": 11}, [0.5, 0.5, 5.5])],
)
def test_the_loss_is_smoothed_and_weighted(weights, expected):
    task = image_task(LINEAR, {"task.label_smoothing": 0.3, "task.class_weights": weights}, counts=[6, 3, 1])
    rows = image_slice()
    targets = 0.7 * F.one_hot(rows["label"]) + 0.1
    losses = -(targets * task.model(as_floats(rows)).log_softmax(1)).sum(1)
    torch.testing.assert_close(task.loss(rows).total, (losses * torch.tensor(expected)[rows["label"]]).sum())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.class_weights={rde: 2}", "task.class_weights.rde is not a class"),
        ("task.class_weights=even", "task.class_weights should be balanced, or"),
        ("model.layers=21", "depth is 6n\\+2, such as 20"),
        ("model.kind=lstm", "model.kind must be one of resnet"),
        ("eval.attack.kind=pgd", "eval.attack.epsilon is missing"),
        ("eval.attack.epsilon=8", "Did you mean 8/255"),
    ],
)
def test_a_mistake_in_the_settings_is_explained(override, message):
    with pytest.raises(raytrain.InputError, match=message):
        train(override, config=IMAGES)


def test_metrics_match_scikit_learn_on_two_workers():
    generator = np.random.default_rng(0)
    pixels = generator.integers(0, 256, (90, 4, 4, 1), dtype=np.uint8)
    labels = np.minimum(generator.geometric(0.3, 90) - 1, 6)
    np.savez("noise.npz", x=pixels, y=labels)
    status = finish_on(2, LINEAR, "data.train=noise.npz", "data.valid=noise.npz", "eval.metric=macro_f1", config=IMAGES)
    with torch.no_grad():
        probabilities = (
            raytrain.load_model("run", "latest")(torch.tensor(pixels).movedim(3, 1) / 255).softmax(1).numpy()
        )
    predicted = probabilities.argmax(1)
    expected = {
        "count": 90,
        "loss": metrics.log_loss(labels, probabilities),
        "accuracy": metrics.accuracy_score(labels, predicted),
        "top5_accuracy": metrics.top_k_accuracy_score(labels, probabilities, k=5),
        "macro_f1": metrics.f1_score(labels, predicted, average="macro"),
    }
    for name, recall in enumerate(metrics.recall_score(labels, predicted, average=None)):
        expected[f"class_accuracy/{name}"] = recall
    reported = {name: value for name, value in status.metrics.items() if name.startswith("valid/")}
    assert reported == pytest.approx({f"valid/{name}": value for name, value in expected.items()})
    scores = curve("valid/macro_f1")
    assert status.best_step == max(scores, key=scores.get)


def test_mlflow_gets_the_confusion_matrix_and_each_classs_accuracy(mlflow_server, workspace):
    tracking = {"tracking.uri": mlflow_server, "tracking.experiment": workspace.name}
    train(LINEAR, tracking, "eval.attack.epsilon=0.01", config=IMAGES)
    client, run = only_run(*tracking.values())
    assert run.data.metrics["valid/class_accuracy/red"] == 1
    assert run.data.metrics["speed/examples_per_second"] > 0
    samples = Path(client.download_artifacts(run.info.run_id, "samples", str(workspace)))
    assert (samples / "step-00000014-valid-classes.txt").read_text().splitlines()[3] == "red\t6\t1.0000"
    assert Image.open(samples / "step-00000014-valid-confusion.png").width > 120
    assert Image.open(samples / "step-00000014-valid-attack.png").size == (4 * 58, 3 * 58)


def test_predict_names_classes_with_the_preprocessing_of_training():
    train(LINEAR, config=IMAGES)
    pixels, _ = coloured(3, 9)
    Path("photos/deep").mkdir(parents=True)
    Path("photos/notes.txt").write_text("not an image")
    Image.fromarray(pixels[0]).save("photos/a.png")
    ImageOps.expand(Image.fromarray(pixels[1]).resize((80, 80)), (40, 0), "red").save("photos/deep/wide.JPG")
    Image.fromarray(pixels[2]).convert("RGBA").save("no extension", "PNG")
    predictions = json.loads(cli("predict", "run", "photos", "no extension", "--json").stdout)["predictions"]
    assert [prediction["file"] for prediction in predictions] == [
        "photos/a.png",
        "photos/deep/wide.JPG",
        "no extension",
    ]
    assert [prediction["class"] for prediction in predictions] == COLOURS
    expected = raytrain.load_model("run")(torch.tensor(pixels[:1]).movedim(3, 1) / 255).softmax(1)[0].tolist()
    assert predictions[0]["probabilities"] == pytest.approx(dict(zip(COLOURS, expected, strict=True)), abs=1e-6)
    for name, message in (("photos/notes.txt", "Cannot read the image photos/notes.txt"), ("absent", "finds no file")):
        with pytest.raises(raytrain.InputError, match=message):
            raytrain.predict("run", name)
    with pytest.raises(raytrain.InputError, match="neither a language model nor a GAN"):
        raytrain.generate("run")


def test_other_images_are_scored_with_the_runs_own_classes():
    train(LINEAR, config=IMAGES)
    pixels, _ = coloured(3, 9)
    Path("more/red").mkdir(parents=True)
    Image.fromarray(pixels[2]).resize((30, 30)).save("more/red/1.png")
    scores = raytrain.eval("run", "data.test=more")
    assert (scores["count"], scores["class_accuracy/red"]) == (1, 1)
