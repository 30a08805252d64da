import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.distributions import Normal, kl_divergence

import raytrain
from raytrain.config.loading import load_config
from raytrain.data.batches.base import Position
from raytrain.data.batches.rows import ShuffledRows
from raytrain.data.batches.shuffle import derive_seed
from raytrain.data.prepared.dataset import Dataset
from raytrain.engine.validation import Validator
from raytrain.storage.location import Location
from tests.support.images import IMAGES, as_floats, image_slice, image_task
from tests.support.ranks import finish_on
from tests.support.runs import cli, curve, stored, train

pytestmark = pytest.mark.usefixtures("images")


def gan(loss="non_saturating", **model):
    return {"task": {"kind": "gan", "loss": loss}, "model": {"width": 4, "latent": 3, **model}, "data.size": 16}


def mean_loss(task, name, rows):
    """Returns a phase's loss, and leaves the generator seeded to draw the same noise again."""
    torch.manual_seed(0)
    loss = next(phase for phase in task.phases() if phase.name == name).loss(rows)
    torch.manual_seed(0)
    return loss.total / loss.count


def wasserstein_loss(model, real):
    fake = model(torch.randn(len(real), 3)).detach()
    share = torch.rand(len(real), 1, 1, 1)
    gradients = [
        torch.autograd.functional.jacobian(lambda image: model.discriminator(image[None], None)[0].sum(), image, True)
        for image in (1 - share) * real + share * fake
    ]
    penalty = sum((gradient.square().sum().sqrt() - 1) ** 2 for gradient in gradients)
    return model.discriminator(fake, None)[0].sum() - model.discriminator(real, None)[0].sum() + 10 * penalty


def test_the_non_saturating_loss_smooths_only_the_real_side():
    task = image_task(gan())
    rows = image_slice()

    def probability(images):
        return task.model.discriminator(images, None)[0].sigmoid()

    ours = mean_loss(task, "discriminator", rows)
    real = probability(as_floats(rows))
    fake = probability(task.model(torch.randn(6, 3)))
    torch.testing.assert_close(ours, -(0.9 * real.log() + 0.1 * (1 - real).log() + (1 - fake).log()).mean())
    torch.testing.assert_close(mean_loss(task, "generator", rows), -fake.log().mean())


def test_a_gradient_penalty_on_two_workers_matches_one_process():
    settings = {**gan("wgan_gp"), "optimizer": {"kind": "sgd", "lr": 1}}
    train(settings, "run.dir=start", "train.steps=0", config=IMAGES)
    finish_on(2, settings, "train.steps=1", config=IMAGES)
    model = raytrain.load_model("start").train()
    split = Dataset.open(Location.of(raytrain.prepare(IMAGES, settings)["dir"])).splits["train"]
    batch = torch.tensor(ShuffledRows(split, 10, 0).read(Position(0, 0), 0, 10)["image"]).movedim(3, 1) / 255
    for index, real in enumerate(batch.split(4)):
        torch.manual_seed(derive_seed(0, 0, "discriminator", 0, index))
        (wasserstein_loss(model, real) / 10).backward()
    for name, parameter in model.discriminator.named_parameters():
        torch.testing.assert_close(stored()[f"discriminator.{name}"], parameter.data - parameter.grad)


def test_the_fisher_multiplier_descends_its_own_gradient_and_rests_in_evaluation():
    task = image_task(gan("fisher"), "task.rho=0.5")
    rows = image_slice()
    task.model.multiplier.fill_(0.3)
    ours = mean_loss(task, "discriminator", rows)
    real, _ = task.model.discriminator(as_floats(rows), None)
    fake, _ = task.model.discriminator(task.model(torch.randn(6, 3)), None)
    slack = 1 - (real**2).mean() / 2 - (fake**2).mean() / 2
    torch.testing.assert_close(ours, -(real.mean() - fake.mean() + 0.3 * slack - 0.25 * slack**2))
    task.model.eval()
    task.evaluate(rows)
    torch.testing.assert_close(task.model.state_dict()["multiplier"], 0.3 - 0.5 * slack.detach())


def test_a_vae_gans_three_losses():
    task = image_task(gan("vae_gan"), "task.real_smoothing=0")
    rows = image_slice()
    model = task.model
    real = as_floats(rows)
    mean, log_variance = model.encoder(real, None)[0].chunk(2, 1)
    posterior = Normal(mean, (0.5 * log_variance).exp())

    def probability(images):
        return model.discriminator(images, None)[0].sigmoid()

    ours = mean_loss(task, "encoder", rows)
    reconstruction = model(posterior.rsample())
    fake = model(torch.randn(6, 3))
    error = (model.discriminator.features(reconstruction) - model.discriminator.features(real)).square().mean()
    torch.testing.assert_close(ours, error + 0.1 * kl_divergence(posterior, Normal(0, 1)).mean())
    torch.testing.assert_close(
        mean_loss(task, "generator", rows), 5 * error - (probability(reconstruction) * probability(fake)).log().mean()
    )
    ours = mean_loss(task, "discriminator", rows)
    fake = model(torch.randn(6, 3))
    reconstruction = model(posterior.rsample())
    torch.testing.assert_close(
        ours, -(probability(real) * (1 - probability(fake)) * (1 - probability(reconstruction))).log().mean()
    )


def record_each_ranks_weights(rank):
    test = Validator.test

    def record(validator):
        np.savez(f"rank-{rank}.npz", **validator._task.model.state_dict())
        test(validator)

    Validator.test = record


@pytest.mark.parametrize("norm", ["batch", "spectral"])
def test_a_discriminator_with_state_has_the_same_weights_on_every_rank(norm):
    status = finish_on(2, gan(norm=norm), config=IMAGES, setup=record_each_ranks_weights)
    torch.testing.assert_close(dict(np.load("rank-0.npz")), dict(np.load("rank-1.npz")), atol=0, rtol=0)
    assert status.weights_sha256 == train(gan(norm=norm), "run.dir=alone", config=IMAGES).weights_sha256


def test_each_phase_has_its_own_optimizer_and_repeats():
    own = {"task.repeats.discriminator": 5, "optimizer.phases.generator.lr": 0.5}
    for steps in (4, 10):
        train(gan(), own, f"train.steps={steps}", config=IMAGES)
    counts = {key.split("/")[0]: int(value) for key, value in stored("optimizer.safetensors").items() if "/step" in key}
    assert counts == {"discriminator": 50, "generator": 10}
    assert (curve("train/discriminator/lr")[10], curve("train/generator/lr")[10]) == (2e-4, 0.5)
    assert load_config(IMAGES, [gan()]).optimizer.betas == (0.5, 0.999)


def test_each_evaluation_draws_from_the_same_noise():
    train(
        gan(norm="none"),
        "optimizer.lr=0",
        "eval.every_steps=100",
        "train.steps=200",
        "train.batch_size=4",
        config=IMAGES,
    )
    first, second = (np.asarray(Image.open(path), float) for path in sorted(Path("run/samples").glob("*grid.png")))
    # Only the generator's running statistics have moved.
    assert np.abs(first - second).mean() < np.abs(first[:66] - first[66:132]).mean() / 3


def test_generate_writes_a_png():
    train(gan(conditional=True), config=IMAGES)
    result = cli("generate", "run", "--count", "12", "--label", "red", "--json")
    with Image.open(json.loads(result.stdout)["file"]) as picture:
        assert (picture.format, picture.size) == ("PNG", (660, 132))
        assert picture.tobytes() == raytrain.generate("run", count=12, label="red").tobytes()
        assert picture.tobytes() != raytrain.generate("run", count=12, label="blue").tobytes()
    with pytest.raises(raytrain.InputError, match="Choose from: blue, green, red"):
        raytrain.generate("run", label="7")


@pytest.mark.parametrize(
    ("override", "message"),
    [("model.norm=batch", "cannot be batch with wgan_gp"), ("task.repeats.critic=2", "is not a phase of this task")],
)
def test_a_mistake_in_the_settings_is_explained(override, message):
    with pytest.raises(raytrain.InputError, match=message):
        train(gan("wgan_gp"), override, config=IMAGES)
