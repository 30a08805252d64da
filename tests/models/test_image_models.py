import pytest
import torch

from tests.support.images import image_task


@pytest.mark.parametrize(
    ("model", "millions"),
    [
        ({"kind": "resnet", "layers": 20}, 0.27),
        ({"kind": "resnet", "layers": 32}, 0.46),
        ({"kind": "resnet", "layers": 56}, 0.85),
        ({"kind": "preact_resnet"}, 11.17),
        ({"kind": "wide_resnet", "layers": 40, "widen": 4}, 8.95),
    ],
)
def test_cifar_models_have_their_usual_sizes(model, millions):
    task = image_task({"model": model}, shape=(32, 32, 3), classes=list("abcdefghij"))
    assert round(sum(parameter.numel() for parameter in task.model.parameters()) / 1e6, 2) == millions


@pytest.mark.parametrize("shape", [(28, 28, 1), (32, 32, 3), (5, 13, 3), (45, 30, 1)])
def test_a_gan_generates_and_scores_images_of_any_shape(shape):
    settings = {"task": {"kind": "gan", "loss": "vae_gan"}, "model": {"width": 2, "latent": 3, "conditional": True}}
    model = image_task(settings, shape=shape).model
    labels = torch.tensor([2])
    images = model(torch.randn(1, 3), labels)
    assert images.movedim(1, 3).shape == (1, *shape)
    assert 0 <= images.min() <= images.max() <= 1
    assert (model.discriminator(images, labels)[0].shape, model.encoder(images, labels)[0].shape) == ((1, 1), (1, 6))
