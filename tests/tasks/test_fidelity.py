"""A GAN's FID and KID, and its samples as files."""

from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import torch
from PIL import Image

import raytrain
from raytrain.config.features import FeatureSettings
from raytrain.storage.location import Location
from raytrain.tasks.fidelity import Features, distances
from tests.support.images import COLOURS, IMAGES
from tests.support.pretrained import write_image_model
from tests.support.ranks import require_same_bits
from tests.support.runs import cli, curve, refusal, stored, train

pytestmark = pytest.mark.usefixtures("images")
GAN = {**IMAGES, "task": {"kind": "gan"}, "model": {"kind": "dcgan", "width": 4, "latent": 4, "conditional": True}}
OWN = """
from torch import nn


def pooled(side=1):
    return nn.Sequential(nn.Conv2d(3, 2, 1), nn.AdaptiveAvgPool2d(side))
"""
POOLED = {"eval.features": {"kind": "own:pooled", "args": {"side": 2}}}


def test_the_distances_are_those_of_their_papers():
    generator = torch.Generator().manual_seed(0)
    real = torch.randn(60, 5, generator=generator).double()
    fake = 0.3 + real.roll(1, 0) @ torch.randn(5, 5, generator=generator).double()
    x, y = real.numpy(), fake.numpy()
    first, second = np.cov(x.T), np.cov(y.T)
    fid = ((x.mean(0) - y.mean(0)) ** 2).sum() + np.trace(first + second - 2 * scipy.linalg.sqrtm(first @ second).real)

    def kernel(a, b):
        return (a @ b.T / 5 + 1) ** 3

    within = sum((kernel(a, a).sum() - np.trace(kernel(a, a))) / (60 * 59) for a in (x, y))
    assert distances(real, fake) == pytest.approx({"fid": fid, "kid": within - 2 * kernel(x, y).mean()}, abs=1e-8)


def test_kid_has_a_deviation_once_its_subsets_differ(monkeypatch):
    monkeypatch.setattr("raytrain.tasks.fidelity._KID_SUBSET_SIZE", 20)
    real, fake = torch.randn(2, 21, 5, generator=torch.Generator().manual_seed(0))
    assert "kid_std" not in distances(real[:20], fake[:20])
    assert distances(real, fake)["kid_std"] > 0
    assert distances(real, fake) == distances(real, fake)


def test_fid_decides_the_best_and_is_the_same_after_a_kill_and_a_resize():
    Path("own.py").write_text(OWN)
    status = require_same_bits(POOLED, "eval.every_steps=3", config=GAN, kill_after=8)
    fid = curve("valid/fid")
    assert status.best_step == min(fid, key=fid.get)
    assert len(set(fid.values())) == 5
    plain = train("run.dir=plain", config=GAN)
    assert (plain.weights_sha256, plain.best_step, stored(run="plain").keys()) == (
        status.weights_sha256,
        None,
        stored().keys(),
    )
    assert raytrain.eval("plain", POOLED)["fid"] == fid[14]
    assert raytrain.eval("plain", POOLED, "eval.features.args.side=1")["fid"] != fid[14]
    assert raytrain.generate("run")  # It needs no feature model, so no trust.
    Path("own.py").write_text(OWN.replace("pooled", "renamed"))
    assert raytrain.eval("plain", {"eval.features": {"kind": "own:renamed", "args": {"side": 2}}})["fid"] == fid[14]
    assert raytrain.eval("run", checkpoint="latest", trust=True)["fid"] == fid[14]


def test_eval_does_not_take_the_runs_old_copy_of_a_module_for_the_callers():
    Path("own.py").write_text(f"{OWN}\n\ndef Net():\n    return nn.Sequential(nn.Flatten(), nn.Linear(192, 3))\n")
    train("model=own:Net", "train.steps=1", config=IMAGES)
    Path("own.py").write_text("def attack(model, images, labels):\n    return images\n")
    with pytest.raises(raytrain.InputError, match="own:attack needs own.py, which has changed"):
        raytrain.eval("run", "eval.attack.kind=own:attack", "eval.attack.epsilon=0.1", trust=True)


def test_a_model_from_transformers_gives_the_features_of_its_own_pipeline():
    import transformers

    write_image_model()
    features = Features(FeatureSettings.model_validate({"kind": "huggingface", "name": "tiny-resnet"}))
    network = features._loaded()
    images = torch.randint(256, (2, 3, network._side, network._side)) / 255
    model = transformers.AutoModel.from_pretrained("tiny-resnet")
    expected = model((images - network.mean) / network.deviation).pooler_output.flatten(1)
    torch.testing.assert_close(features(images), expected)
    assert features(images[:, :1]).shape == expected.shape
    assert (
        train({"eval.features": {"kind": "huggingface", "name": "tiny-resnet"}}, "train.steps=1", config=GAN).best_step
        == 1
    )


def test_a_feature_model_that_cannot_serve_is_refused_before_step_1():
    assert "eval.features are for a GAN's" in refusal("eval.features=inception", config=IMAGES)
    assert "pip install torch-fidelity" in refusal("eval.features=inception", config=GAN)
    Path("empty").mkdir()
    assert "has no image processor" in refusal({"eval.features": {"kind": "huggingface", "name": "empty"}}, config=GAN)
    assert "must make a torch.nn.Module" in refusal("eval.features=uuid:uuid4", config=GAN)
    with pytest.raises(raytrain.InputError, match="Set eval.features"):
        raytrain.sweep(GAN, "run.seed=[1,2]")


def test_generate_writes_one_image_to_a_file(anywhere):
    train("train.steps=1", config=GAN)
    assert cli("generate", "run", "--count", "104", "--out", anywhere).returncode == 0
    names = [name for name in Location.of(anywhere).names() if not name.startswith(".")]
    assert names == [f"{number:06d}-{COLOURS[number % 3]}.png" for number in range(104)]
    assert "exists" in cli("generate", "run", "--out", anywhere).stderr
    raytrain.generate("run", count=2, label="red", out="two")
    first, second = (np.asarray(Image.open(f"two/00000{number}-red.png")) for number in (0, 1))
    grid = np.asarray(raytrain.generate("run", count=2, label="red"))
    assert (grid[1:57:7, 1:57:7] == first).all()
    assert first.shape == second.shape == (8, 8, 3)
