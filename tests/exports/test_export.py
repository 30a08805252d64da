import base64
import io
import json
import shutil
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import raytrain
from raytrain.storage.location import Location
from tests.support.images import COLOURS, IMAGES, coloured
from tests.support.labelled import labelled
from tests.support.own import own
from tests.support.pretrained import write_language_model
from tests.support.runs import LLAMA, ROTARY, TRANSFORMER, cli, snapshot, train
from tests.support.servers import BIN, answers, free_port, running, wait_for

pytestmark = pytest.mark.usefixtures("corpus", "images")


def test_the_best_weights_are_written_as_safetensors_or_npz(anywhere):
    status = train("eval.every_steps=5", "eval.mode=max", "model.tied=true")
    report = json.loads(cli("export", "run", "--out", f"{anywhere}/model", "--json").stdout)
    assert (report["format"], report["step"], status.best_step) == ("safetensors", 5, 5)
    expected = raytrain.load_model("run", 5).state_dict()
    torch.testing.assert_close(
        safetensors.torch.load(Location.of(report["path"]).read()), dict(expected), rtol=0, atol=0
    )
    raytrain.export("run", "model.NPZ")
    with np.load("model.NPZ") as arrays:
        np.testing.assert_equal(dict(arrays), {name: tensor.numpy() for name, tensor in expected.items()})


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("train.txt", {"overwrite": True}, "is no earlier output"),
        ("train.txt", {"format": "mlflow", "overwrite": True}, "exists and is a file"),
        ("run/checkpoints/step-00000001-attempt-0001", {"overwrite": True}, "is no earlier output"),
        ("prepared", {"format": "mlflow", "overwrite": True}, "is no earlier output"),
        ("run/checkpoints/step-00000001-attempt-0001", {"format": "hf", "overwrite": True}, "is no earlier output"),
        ("model.pt", {}, "no pickle is written"),
        ("model", {"format": "huggingfaec"}, "Did you mean huggingface"),
        ("model", {"format": "huggingface"}, "This is lstm"),
        ("model", {"weights": "averaged"}, "has no averaged weights"),
    ],
)
def test_a_refused_export_changes_nothing(out, options, message):
    train("train.steps=1")
    before = snapshot()
    with pytest.raises(raytrain.InputError, match=message):
        raytrain.export("run", out, **options)
    assert snapshot() == before


@pytest.mark.parametrize(
    "settings",
    [
        TRANSFORMER,
        {**TRANSFORMER, "model.tied": False, "model.bias": True, "data.tokenizer": "char"},
        {**TRANSFORMER, "data.tokenizer": "byte"},
        {**TRANSFORMER, "data.tokenizer": "bpe"},
        {"model.kind": "huggingface", "model.name": "tiny-gpt"},
        ROTARY,
        LLAMA,
        {**LLAMA, "model.tied": True, "model.kv_heads": None, "model.rotary_base": 50},
        {**ROTARY, "model.tied": False, "model.bias": True, "data.keep_blank_lines": True},
    ],
    ids=["word", "char", "byte", "bpe", "pretrained", "rotary", "llama", "llama-tied", "rotary-untied"],
)
def test_transformers_gives_the_same_tokens_and_logits(settings):
    import transformers

    write_language_model()
    train(settings, "train.steps=5")
    raytrain.export("run", "out", format="huggingface")
    language_model = raytrain.load_language_model("run")
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    text = "the cat sat\n\nthe owl"
    if language_model.tokenizer.name in ("word", "byte", "subword"):
        text += " é"
    assert tokenizer(text).input_ids == language_model.encode(text)
    assert tokenizer.eos_token_id == language_model.tokenizer.end
    assert language_model.tokenizer.name == "word" or tokenizer.decode(language_model.encode(text)) == text
    model, report = transformers.AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    ids = torch.tensor([language_model.encode(text)[:6]])
    ours = language_model.model(ids)
    torch.testing.assert_close(model(ids).logits, getattr(ours, "logits", ours))


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def test_a_registered_classifier_answers_through_mlflow_models_serve(mlflow_server, workspace):
    train("model.kind=convnet", "optimizer.lr=0.01", config=IMAGES)
    report = raytrain.export("run", "model", f"tracking.uri={mlflow_server}", register=workspace.name)
    assert report["registered"] == f"models:/{workspace.name}/1"
    assert not [path for path in Path("model").rglob("*") if path.suffix in (".pkl", ".pt", ".pth")]
    images = [png(pixels.repeat(3, 0).repeat(3, 1)) for pixels in coloured(3, 9)[0]]
    Path("first.png").write_bytes(images[0])
    (expected,) = raytrain.predict("run", "first.png")
    shutil.rmtree("run")
    shutil.rmtree("model")
    port = free_port()
    command = [BIN / "mlflow", "models", "serve", "-m", report["registered"], "-p", port, "--env-manager", "local"]
    with running(command, workspace / "serve.log", {"MLFLOW_TRACKING_URI": mlflow_server}):
        wait_for(lambda: answers(f"http://127.0.0.1:{port}/ping"), "the model")
        body = json.dumps({"dataframe_records": [{"image": base64.b64encode(image).decode()} for image in images]})
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/invocations", body.encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request) as reply:
            predictions = json.load(reply)["predictions"]
    assert [prediction["class"] for prediction in predictions] == COLOURS
    assert json.loads(predictions[0]["probabilities"]) == pytest.approx(expected["probabilities"], abs=1e-5)


def served(**options):
    from mlflow import pyfunc

    raytrain.export("run", "model", format="mlflow", **options)
    return pyfunc.load_model("model")


def test_a_served_language_model_writes_as_generate_does():
    train("train.steps=3")
    answer = served().predict({"prompt": ["the cat"]}, {"tokens": 9, "seed": 4, "top_p": 0.9})
    assert answer["text"].tolist() == [raytrain.generate("run", "the cat", tokens=9, seed=4, top_p=0.9)]


def test_a_served_gan_draws_a_class():
    train("task.kind=gan", "model.conditional=true", "model.width=4", "train.steps=1", config=IMAGES)
    (picture,) = served().predict({"label": ["red"]})["image"]
    assert Image.open(io.BytesIO(picture)).size == (8, 8)


def test_a_users_task_is_served_from_tensors_or_from_a_tables_raw_columns():
    train("train.steps=2", config=own())
    with pytest.raises(raytrain.InputError, match="--trust"):
        served()
    points = np.array([[1, 2], [3, 4]], np.float32)
    np.testing.assert_allclose(
        served(trust=True).predict(points), raytrain.load_model("run", trust=True)(torch.tensor(points)).detach()
    )
    Path("t.csv").write_text("size,town,ill,id\n" + "1.5,Bath,0,1\n0.5,York,1,2\n" * 20)
    table = {"kind": "table", "train": "t.csv", "columns": {"x": ["size", "town"], "y": "ill", "id": "id"}}
    train("train.steps=2", config={**own(), "data": table}, fresh=True)
    answer = served(trust=True, overwrite=True).predict({"size": [2.0], "town": ["York"]})
    np.testing.assert_allclose(answer, raytrain.load_model("run", trust=True)(torch.tensor([[2.0, 1]])).detach())


def test_a_datasets_classifier_is_served_with_inputs_of_any_length():
    train(config=labelled("tokens", "Bag", "as_keywords"))
    inputs = {"ids": np.array([[1, 4, 4], [3, 0, 0]]), "lengths": np.array([3, 1])}
    expected = raytrain.load_model("run", trust=True)(*map(torch.tensor, inputs.values())).logits.detach()
    np.testing.assert_allclose(served(trust=True).predict(inputs), expected)
    train(config=labelled("text", "Reader"), fresh=True)
    expected = raytrain.load_model("run", trust=True)(["1 4", "3"])["logits"].detach()
    np.testing.assert_allclose(served(trust=True, overwrite=True).predict(np.array(["1 4", "3"])), expected)


def test_a_model_is_registered_where_mlflows_settings_say(mlflow_server, workspace, monkeypatch):
    from mlflow import MlflowClient

    train("train.steps=1")
    registry = f"sqlite:///{workspace}/registry.db"
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", registry)
    # Artifacts on this disk spare a request for each of the model's files.
    MlflowClient(mlflow_server, mlflow_server).create_experiment(workspace.name, (workspace / "artifacts").as_uri())
    tracking = {"tracking.uri": mlflow_server, "tracking.experiment": workspace.name}
    raytrain.export("run", "model", tracking, register=workspace.name)
    for uri, count in ((registry, 1), (mlflow_server, 0)):
        assert len(MlflowClient(mlflow_server, uri).search_model_versions(f"name='{workspace.name}'")) == count


def test_generate_replaces_only_its_own_output():
    train("train.steps=1")
    before = snapshot()
    assert "is no earlier output" in cli("generate", "run", "--out", "train.txt", "--overwrite").stderr
    assert snapshot() == before


def test_narrow_sixteen_bit_images_are_predicted_and_served_with_the_contrast_of_training():
    for name, level in (("dim", 1000), ("lit", 1100)):
        Path("scans", name).mkdir(parents=True)
        for number in range(5):
            Image.fromarray(np.full((8, 8), level + number, np.uint16)).save(f"scans/{name}/{number}.png")
    train("model.kind=convnet", "data.train=scans", "data.valid_fraction=0", "optimizer.lr=0.01", config=IMAGES)
    files = ["scans/dim/0.png", "scans/lit/0.png"]
    assert [prediction["class"] for prediction in raytrain.predict("run", *files)] == ["dim", "lit"]
    assert served().predict({"image": [Path(file).read_bytes() for file in files]})["class"].tolist() == ["dim", "lit"]
