import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance
from torch.nn import functional as F

from raytrain.tasks.transforms import color_jitter, mixup, resized_crop
from tests.support.images import IMAGES, as_floats, image_slice, image_task
from tests.support.ranks import require_same_bits


def test_a_resized_crop_is_a_box_within_the_image_of_the_asked_area_and_shape():
    ramp = (torch.arange(64) + 0.5) / 64
    torch.manual_seed(0)
    crops = resized_crop(torch.stack(torch.meshgrid(ramp, ramp, indexing="xy")).expand(500, 2, 64, 64), 0.3)
    width = 2 * (crops[:, 0, 0, 48] - crops[:, 0, 0, 16])
    height = 2 * (crops[:, 1, 48, 0] - crops[:, 1, 16, 0])
    area = width * height
    aspect = width / height
    left = crops[:, 0, 0, 16] - 16.5 / 64 * width
    assert [area.min(), area.mean(), area.max()] == pytest.approx([0.3, 0.65, 1], abs=0.03)
    assert [aspect.min(), aspect.max()] == pytest.approx([3 / 4, 4 / 3], abs=0.02)
    assert [left.min(), (left + width).max()] == pytest.approx([0, 1], abs=0.01)


def test_colour_jitter_is_pillows():
    pixels = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    torch.manual_seed(3)
    factors = 1 + 0.4 * (2 * torch.rand(3) - 1)
    expected = Image.fromarray(pixels)
    for enhancer, factor in zip(
        (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color), factors, strict=True
    ):
        expected = enhancer(expected).enhance(factor.item())
    torch.manual_seed(3)
    jittered = color_jitter(torch.tensor(pixels).movedim(2, 0)[None] / 255, 0.4)
    np.testing.assert_allclose(jittered[0].movedim(0, 2) * 255, np.asarray(expected), atol=4)


def test_mixup_trains_on_the_blend_of_the_labels():
    task = image_task("model.kind=softmax", "task.mixup=0.4")
    rows = image_slice()
    torch.manual_seed(0)
    loss = task.loss(rows).total
    torch.manual_seed(0)
    shares = mixup(as_floats(rows), rows["label"], 0.4)[2]
    blend = torch.diag(1 - shares) + torch.diag(shares).roll(-1, 1)
    logits = task.model(torch.einsum("ij,jchw->ichw", blend, as_floats(rows)))
    torch.testing.assert_close(loss, F.cross_entropy(logits, blend @ F.one_hot(rows["label"]).float(), reduction="sum"))
    assert mixup(torch.zeros(9000, 1, 1, 1), torch.zeros(9000), 0.4)[2].var() == pytest.approx(1 / (4 * 1.8), abs=0.005)


@pytest.mark.usefixtures("images")
def test_all_augmentations_together_keep_the_same_bits():
    own = {"kind": "tests.support.own:darkened", "args": {"by": 0.5}}
    darkened, _ = image_task({"task.augmentation": own}).augmented(image_slice())
    assert darkened.sum() < 0.9 * as_floats(image_slice()).sum()
    settings = {"task": {"resized_crop": 0.5, "color_jitter": 0.3, "mixup": 0.2, "augmentation": own}}
    require_same_bits(settings, "model.kind=convnet", "data.sampling=balanced", config=IMAGES, kill_after=9)
