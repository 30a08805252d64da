"""timm's models by name. Tiny ones in a local folder stand in for those on the hub."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn import functional as F

import raytrain
from tests.support.images import IMAGES, as_floats, image_slice, image_task
from tests.support.own import own
from tests.support.runs import train

pytestmark = pytest.mark.vision
MEAN = [0.1, 0.2, 0.6]
STD = [0.5, 0.4, 0.3]


def publish(classes=5):
    """Saves a small vision transformer as timm's hub has them, and returns it."""
    import timm

    args = {"depth": 1, "embed_dim": 8, "num_heads": 2, "patch_size": 4}
    network = timm.create_model("test_vit", num_classes=classes, img_size=16, **args)
    cfg = {**network.pretrained_cfg, "input_size": [3, 16, 16], "mean": MEAN, "std": STD, "num_classes": classes}
    Path("base").mkdir()
    config = {"architecture": "test_vit", "pretrained_cfg": cfg, "model_args": args}
    Path("base/config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(network.state_dict(), "base/model.safetensors")
    return network.eval()


def local(**settings):
    return {"model": {"kind": "timm", "name": "local-dir:base", **settings}}


@pytest.mark.parametrize("classes", [3, 5])
def test_it_is_the_published_network_with_a_new_head_and_its_own_preprocessing(classes):
    published = publish(classes)
    model = image_task(local()).model.eval()
    assert not torch.equal(model.network.head.weight, published.head.weight[:3])
    published.head = model.network.head
    images = as_floats(image_slice())
    scaled = F.interpolate(images, 16, mode="bicubic")
    expected = published((scaled - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None])
    torch.testing.assert_close(model(images), expected)


def test_the_settings_and_the_datas_channels_reach_timm():
    published = publish()
    network = image_task(local(size=12, args={"drop_rate": 0.25}), shape=(8, 8, 1)).model.network
    assert (network.patch_embed.img_size, network.head_drop.p) == ((12, 12), 0.25)
    torch.testing.assert_close(network.patch_embed.proj.weight, published.patch_embed.proj.weight.sum(1, keepdim=True))
    assert not torch.equal(image_task(local(pretrained=False)).model.network.pos_embed, published.pos_embed)


@pytest.mark.usefixtures("images")
def test_a_run_resumes_exactly_and_is_used_once_its_base_is_gone():
    publish()
    settings = local(args={"drop_rate": 0.1})
    unbroken = train(settings, "train.steps=4", "run.dir=unbroken", config=IMAGES)
    train(settings, "train.steps=2", config=IMAGES)
    shutil.rmtree("base")
    resumed = train(settings, "train.steps=4", config=IMAGES)
    assert resumed.weights_sha256 == unbroken.weights_sha256
    assert raytrain.eval("run", checkpoint="latest")["loss"] == resumed.metrics["valid/loss"]
    raytrain.export("run", "weights.npz")
    assert np.load("weights.npz")["network.head.weight"].shape == (3, 8)


class Wrapping(raytrain.Task):
    def __init__(self, model):
        super().__init__(torch.nn.Sequential(model))

    def loss(self, rows):
        logits = self.model(rows["image"].permute(0, 3, 1, 2) / 255)
        return raytrain.Loss.mean(F.cross_entropy(logits, rows["label"].long()), len(logits))


@pytest.mark.usefixtures("images")
def test_a_task_that_wraps_the_model_resumes_from_its_base():
    publish()
    config = {**IMAGES, **local(), "task": f"{__name__}:Wrapping"}
    config["data"] = {**IMAGES["data"], "kind": "images"}
    unbroken = train("train.steps=4", "run.dir=unbroken", config=config)
    train("train.steps=2", config=config)
    assert train("train.steps=4", config=config).weights_sha256 == unbroken.weights_sha256


@pytest.mark.usefixtures("images")
def test_an_mlflow_model_requires_timm_and_not_the_base():
    from mlflow import pyfunc

    publish()
    train(local(), "train.steps=1", config=IMAGES)
    shutil.rmtree("base")
    raytrain.export("run", "model", format="mlflow")
    assert "\ntimm==" in Path("model/requirements.txt").read_text()
    assert pyfunc.load_model("model").metadata.metadata["step"] == 1


def test_a_datasets_images_reach_the_network_as_they_are(capsys):
    publish()
    train(local(), "task=classifier", "train.steps=1", config=own("Squares"))
    assert f"Your Dataset must normalise with the mean {MEAN}" in capsys.readouterr().err
    model = raytrain.load_model("run")
    images = torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(model(images), model.network(images))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "resnet18", "args": {"num_classes": 3}}, "model.args.num_classes follows from the data"),
        ({"name": "resnte18"}, "which timm does not have. Did you mean resnet18"),
        ({"name": "resnet18.a1_in1"}, "Did you mean resnet18.a1_in1k"),
        ({"name": "local-dir:absent"}, "which timm cannot load"),
        ({"name": "test_resnet", "pretrained": False, "args": {"dorp_rate": 1}}, "model.args do not fit .*dorp_rate"),
        ({"name": "resnet200", "pretrained": True}, "timm has no weights for resnet200"),
    ],
)
def test_a_mistake_is_explained(settings, message):
    with pytest.raises(raytrain.InputError, match=message):
        image_task(local(**settings))


def test_a_missing_timm_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(raytrain.InputError, match="Run: pip install timm$"):
        image_task(local())
