import pytest
import torch

import raytrain
from raytrain.tasks.task import Slice
from tests.support.images import IMAGES, coloured, image_task
from tests.support.ranks import require_same_bits
from tests.support.runs import curve, entries, refusal, stored, train

pytestmark = pytest.mark.usefixtures("images")
GAN = {"task.kind": "gan", "model": {"kind": "dcgan", "width": 4, "latent": 4, "conditional": True}}
ENCODER = {**GAN, "task.kind": "gan_encoder", "optimizer.lr": 0.01}


def test_the_loss_weighs_the_errors_of_the_reconstruction_and_of_the_recovered_noise():
    task = image_task(ENCODER, "task.latent_weight=0.5")
    model = task.model.eval()
    pixels, labels = map(torch.tensor, coloured(6, 0))
    torch.manual_seed(0)
    loss = task.loss(Slice({"image": pixels, "label": labels}))
    torch.manual_seed(0)
    noise = torch.randn(6, 4)
    real = pixels.movedim(3, 1) / 255
    rebuilt = model(model.encoder(real, labels)[0][:, :4], labels)
    recovered = model.encoder(model(noise, labels), labels)[0][:, :4]
    expected = (rebuilt - real).square().mean() + 0.5 * (recovered - noise).square().mean()
    torch.testing.assert_close(loss.total / loss.count, expected)


def test_the_encoder_learns_against_an_unchanged_generator_and_keeps_its_bits():
    train(GAN, "run.dir=gan", "train.steps=20", "optimizer.lr=0.01", config=IMAGES)
    settings = (ENCODER, "init.source=gan", "train.steps=16", "eval.at_start=true")
    require_same_bits(*settings, config=IMAGES, kill_after=5)
    errors = curve("valid/reconstruction")
    assert errors[16] < errors[0]
    generator = {name: tensor for name, tensor in stored(run="gan").items() if name.startswith("generator.")}
    torch.testing.assert_close({name: stored()[name] for name in generator}, generator, rtol=0, atol=0)
    assert any("reconstructions" in (entry.file or "") for entry in entries())
    assert raytrain.generate("run", count=4).tobytes() == raytrain.generate("gan", count=4).tobytes()
    assert "has generator.classes" in refusal(*settings, "model.conditional=false", "run.dir=other", config=IMAGES)


def test_without_a_finished_generator_it_is_refused():
    assert "init.source must give all of the generator" in refusal(ENCODER, config=IMAGES)
