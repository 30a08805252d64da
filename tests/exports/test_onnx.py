"""ONNX exports under onnxruntime, and the inputs and class names of any export."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import raytrain
from raytrain.data.images.pixels import to_pixels
from raytrain.data.images.schema import ImageSchema, Shape
from raytrain.exports.onnx_images import fitted
from raytrain.tracking.mlflow_client import quiet_mlflow
from tests.support.finetuning import PAIRS, SEQ2SEQ, TEXTS, write_files, write_model
from tests.support.images import COLOURS, IMAGES
from tests.support.pretrained import write_image_model
from tests.support.runs import LLAMA, ROOT, TRANSFORMER, cli, train
from tests.support.serving import KEYWORDS, TABLE, write_photos, write_table


def exported(**options):
    raytrain.export("run", "model.onnx", checkpoint="latest", trust=True, overwrite=True, **options)
    session = onnxruntime.InferenceSession("model.onnx")

    def run(**inputs):
        names = [output.name for output in session.get_outputs()]
        return dict(
            zip(names, session.run(None, {name: np.asarray(value) for name, value in inputs.items()}), strict=True)
        )

    return run, session.get_modelmeta().custom_metadata_map


@given(st.integers(1, 60), st.integers(1, 60), st.integers(2, 20), st.integers(2, 20), st.sampled_from([None, 0.875]))
def test_the_graph_scales_and_crops_as_training_does(height, width, new_height, new_width, crop):
    # Pillow clips between its two passes, in an order that depends on its release. These values never need it.
    pixels = np.random.default_rng(0).integers(64, 192, (height, width, 3), dtype=np.uint8)
    schema = ImageSchema(Shape(new_height, new_width, 3), [], [], [], [], crop=crop)
    expected = to_pixels(pixels, "image", schema.shape, crop=crop)
    assert np.abs(fitted(torch.tensor(pixels[None]), schema)[0].numpy() - expected).max() <= 2


@pytest.mark.usefixtures("images")
def test_an_image_classifier_takes_pixels_of_any_size_and_names_its_class():
    train(
        {"model": {"kind": "resnet", "layers": 8, "width": 4}, "optimizer.lr": 0.02, "train.steps": 30}, config=IMAGES
    )
    write_photos(3)
    for file in Path("photos").iterdir():
        Image.open(file).resize((41, 30)).save(file)
    run, metadata = exported()
    outputs = run(image=[np.asarray(Image.open(file)) for file in sorted(Path("photos").iterdir())])
    expected = raytrain.predict("run", "photos", checkpoint="latest")
    assert outputs["class"].tolist() == [row["class"] for row in expected] == json.loads(metadata["classes"]) == COLOURS
    np.testing.assert_allclose(outputs["probabilities"].max(1), [row["probability"] for row in expected], atol=2e-3)
    content = Path("model.onnx").read_bytes()
    assert str(ROOT).encode() not in content
    assert str(Path.cwd()).encode() not in content


def test_a_table_takes_its_raw_columns_and_refuses_an_unknown_name():
    write_table()
    train("train.steps=30", "optimizer.lr=0.1", config=TABLE)
    Path("names.txt").write_text("groß\r\nklein\r\n", encoding="utf-8-sig")
    shown = cli("export", "run", "--out", "model.onnx", "--classes", "names.txt").stdout
    assert "colour (batch)" in shown
    run, _ = exported(classes="names.txt")
    rows = pd.read_csv("rows.csv")
    outputs = run(size=rows["size"].to_numpy("float32"), colour=rows["colour"].tolist())
    expected = raytrain.predict("run", "rows.csv", checkpoint="latest")
    assert outputs["class"].tolist() == [{"large": "groß", "small": "klein"}[row["class"]] for row in expected]
    np.testing.assert_allclose(outputs["probabilities"].max(1), [row["probability"] for row in expected], atol=1e-5)
    with pytest.raises(Exception, match="unknown name in colour"):
        run(size=np.float32([1]), colour=["pink"])
    Path("names.txt").write_text("one\ntwo\nthree\n")
    with pytest.raises(raytrain.InputError, match="3 names, and the model has 2 classes"):
        exported(classes="names.txt")


@pytest.mark.parametrize("settings", [{"model.lora.rank": 2}, PAIRS], ids=["classifier with LoRA", "regression"])
def test_a_text_model_carries_its_tokenizer(settings):
    write_files()
    write_model("bert")
    train(settings, config=TEXTS)
    run, metadata = exported()
    tokenizer = tokenizers.Tokenizer.from_str(metadata["tokenizer"])
    tokenizer.enable_padding(pad_id=int(metadata["pad_id"]))
    rows = pd.read_csv("texts-valid.csv")
    encodings = tokenizer.encode_batch(
        list(zip(rows.text, rows.other, strict=True) if settings is PAIRS else rows.text)
    )
    inputs = {
        "input_ids": [each.ids for each in encodings],
        "attention_mask": [each.attention_mask for each in encodings],
    }
    expected = pd.DataFrame(raytrain.predict("run", "texts-valid.csv", checkpoint="latest"))
    if settings is PAIRS:
        outputs = run(**inputs, token_type_ids=[each.type_ids for each in encodings])
        np.testing.assert_allclose(outputs["value"], expected["value"], atol=1e-4)
    else:
        np.testing.assert_allclose(run(**inputs)["probabilities"].max(1), expected["probability"], atol=1e-4)


@pytest.mark.usefixtures("corpus")
@pytest.mark.parametrize("settings", [TRANSFORMER, LLAMA, {}], ids=["transformer", "llama", "lstm"])
def test_a_language_model_gives_its_logits_for_any_length(settings):
    train(settings, "train.steps=2")
    run, _ = exported()
    model = raytrain.load_model("run", "latest")
    for tokens in (torch.tensor([[1, 2, 3]] * 2), torch.tensor([[4]])):
        expected = model(tokens) if settings else model(tokens, None)[0]
        np.testing.assert_allclose(run(input_ids=tokens)["logits"], expected.detach(), atol=1e-5)


@pytest.mark.usefixtures("images")
def test_a_gan_draws_from_noise_and_labels():
    train({"task": "gan", "model": {"kind": "dcgan", "width": 4, "latent": 5, "conditional": True}}, config=IMAGES)
    noise, labels = torch.randn(2, 5), torch.tensor([2, 0])
    expected = raytrain.load_model("run").generator(noise, labels).detach().movedim(1, 3)
    np.testing.assert_allclose(exported()[0](noise=noise, label=labels)["image"], expected, atol=1e-5)


def test_an_export_finds_a_keyword_models_inputs_and_can_name_its_classes():
    train("train.steps=2", config=KEYWORDS)
    inputs = {"ids": np.array([[2, 1, 4], [3, 0, 0]]), "mask": np.array([[1, 1, 0], [1, 0, 0]])}
    model = raytrain.load_model("run", "latest", trust=True)
    logits = model(**{name: torch.tensor(rows) for name, rows in inputs.items()})["logits"].detach()
    np.testing.assert_allclose(exported()[0](**inputs)["logits"], logits, atol=1e-6)
    Path("names.txt").write_text("even\nodd\n")
    names = [["even", "odd"][index] for index in logits.argmax(1)]
    assert exported(classes="names.txt")[0](**inputs)["class"].tolist() == names
    for folder, classes in (("plain", None), ("named", "names.txt")):
        raytrain.export("run", folder, format="mlflow", checkpoint="latest", classes=classes, trust=True)
    load = quiet_mlflow().pyfunc.load_model
    np.testing.assert_allclose(load("plain").predict(inputs)["logits"], logits, atol=1e-6)
    assert load("named").predict(inputs)["class"].tolist() == names


def test_a_datasets_classifier_can_give_the_datas_own_names():
    write_photos(30)
    data = {"kind": "tests.support.serving:Folder", "train": "photos"}
    train({"data": data, "model": "softmax", "optimizer.lr": 0.05, "train.steps": 20}, config=IMAGES)
    images = (
        np.float32([np.asarray(Image.open(f"photos/00{number}.png")) for number in range(3)]).transpose(0, 3, 1, 2)
        / 255
    )
    raytrain.export("run", "named", format="mlflow", checkpoint="latest", classes="data", trust=True)
    assert quiet_mlflow().pyfunc.load_model("named").predict(images)["class"].tolist() == COLOURS
    assert exported()[0](input_0=images)["class"].tolist() == COLOURS


@pytest.mark.usefixtures("images")
def test_a_hugging_face_export_takes_the_names():
    write_image_model()
    train({"model": {"kind": "huggingface", "name": "tiny-resnet"}, "train.steps": 1}, config=IMAGES)
    Path("names.txt").write_text("sea\ngrass\nrose\n")
    raytrain.export("run", "tuned", format="huggingface", classes="names.txt")
    assert json.loads(Path("tuned/config.json").read_text())["id2label"] == {"0": "sea", "1": "grass", "2": "rose"}
    with pytest.raises(raytrain.InputError, match="no place for --classes"):
        raytrain.export("run", "weights.npz", classes="names.txt")


@pytest.mark.usefixtures("images")
def test_a_model_that_onnxruntime_computes_otherwise_is_not_written():
    train("model=tests.support.serving:Dropping", "train.steps=1", config=IMAGES)
    with pytest.raises(raytrain.InputError, match="onnxruntime gives another logits than torch"):
        exported()
    assert not Path("model.onnx").exists()


def test_a_text_to_text_model_is_refused_by_name():
    write_files()
    write_model("t5")
    train(SEQ2SEQ, "train.steps=1", config=TEXTS)
    with pytest.raises(raytrain.InputError, match="writes in a loop"):
        exported()
