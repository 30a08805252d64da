"""FID in torch-fidelity's Inception. Random weights stand in for the published ones."""

import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch

import raytrain
from raytrain.config.features import FeatureSettings
from raytrain.tasks.fidelity import Features

pytestmark = pytest.mark.vision


def features_from(weights):
    return Features(FeatureSettings.model_validate({"kind": "inception", "weights": weights}))


def test_the_features_are_torch_fidelitys_for_the_saved_images():
    from torch_fidelity import feature_extractor_inceptionv3 as module

    with (
        mock.patch.object(module, "load_state_dict_from_url"),
        mock.patch.object(module.FeatureExtractorInceptionV3, "load_state_dict"),
    ):
        network = module.FeatureExtractorInceptionV3("inception", ["2048"])
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    torch.save(network.state_dict(), "weights.pth")
    pixels = torch.randint(256, (2, 1, 28, 28), dtype=torch.uint8)
    (expected,) = network(pixels.repeat(1, 3, 1, 1))
    torch.testing.assert_close(features_from("weights.pth")(pixels / 255 + 0.001), expected)
    assert not torch.allclose(*expected)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_the_weights_are_never_unpickled_whole():
    Path("weights.pth").write_bytes(pickle.dumps(Trap(), 2))
    with pytest.raises(raytrain.InputError, match="is not torch-fidelity's Inception"):
        features_from("weights.pth")(torch.zeros(2, 3, 8, 8))
    assert not Path("ran").exists()
