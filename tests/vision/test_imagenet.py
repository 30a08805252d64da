"""The ImageNet recipe, beside torchvision's transforms."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import transforms

import raytrain
from raytrain.data.images.cropping import random_box
from raytrain.data.images.pixels import to_pixels
from raytrain.data.images.schema import Shape
from tests.support.shards import encoded, picture, write_tars

pytestmark = pytest.mark.vision


@pytest.mark.parametrize("size", [(500, 375), (40, 900)])
def test_random_boxes_are_distributed_as_torchvisions(size):
    random.seed(0)
    torch.manual_seed(0)
    image = Image.new("RGB", size)
    theirs = np.array([transforms.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)])
    left, top, right, bottom = np.array([random_box(*size, 0.08) for _ in range(3000)]).T
    for ours, expected in zip((top, left, bottom - top, right - left), theirs.T, strict=True):
        assert ks_2samp(ours, expected).pvalue > 0.001


def test_the_centre_crop_is_that_of_scaling_to_256_and_cropping_to_224():
    image = picture(0).resize((480, 320), Image.Resampling.BICUBIC)
    usual = transforms.Compose(
        [transforms.Resize(256, transforms.InterpolationMode.BICUBIC), transforms.CenterCrop(224)]
    )
    ours = to_pixels(encoded(image), "it", Shape(224, 224, 3), crop=0.875)
    assert np.abs(ours.astype(int) - np.asarray(usual(image))).max() <= 1


def test_the_shipped_config_trains_and_predicts():
    write_tars()
    here = {"run.dir": "run", "cluster.launcher": "local", "cluster.gpus_per_worker": 0, "tracking.uri": "none"}
    short = {"train.steps": 2, "train.batch_size": 4, "train.micro_batch_size": 2, "eval.max_batches": 1}
    data = {"data.train": "shards", "data.valid": "shards", "data.loaders": 1}
    assert raytrain.train("imagenet-resnet50", here, short, data).metrics["valid/count"] == 4
    picture(0).save("one.png")
    assert set(raytrain.predict("run", "one.png")[0]["probabilities"]) == {"0", "1", "2"}
