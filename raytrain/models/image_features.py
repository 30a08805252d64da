"""Models that map images (batch, channels, height, width) from 0 to 1 to the features in which FID is measured."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.features import HuggingFaceFeatureSettings, InceptionFeatureSettings
from raytrain.config.section import SettingError
from raytrain.data.files.downloads import json_file, name_and_revision, unreachable
from raytrain.data.files.sources import find_sources
from raytrain.extras import quiet_transformers


class InceptionFeatures(nn.Module):
    """Gives the 2,048 pooled features of torch-fidelity's Inception, which resizes as TensorFlow 1 did."""

    def __init__(self, settings: InceptionFeatureSettings) -> None:
        super().__init__()
        try:
            from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3, FeatureExtractorInceptionV3
        except (ImportError, RuntimeError):  # A torchvision for another torch raises the latter.
            raise SettingError(
                "kind", "is inception, which needs more packages. Run: pip install torch-fidelity torch torchvision"
            ) from None
        file = find_sources({"weights": [settings.weights or URL_INCEPTION_V3]})["weights"][0]
        with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
            path = file.fetch(Path(scratch))
            try:
                # torch-fidelity would unpickle the file whole, so it gets a copy that holds only the tensors.
                torch.save(torch.load(path, weights_only=True), Path(scratch, "tensors"))
                self.network = FeatureExtractorInceptionV3("inception", ["2048"], str(Path(scratch, "tensors")))
            except Exception:  # torch raises many kinds for a file that is something else.
                raise SettingError(
                    "weights", f"is {file}, which is not torch-fidelity's Inception. Correct it."
                ) from None

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.network((images * 255).round().to(torch.uint8).expand(-1, 3, -1, -1))[0]
        return features


class HuggingFaceFeatures(nn.Module):
    """Resizes and normalises images as a model from transformers expects, and gives its pooled output."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, settings: HuggingFaceFeatureSettings) -> None:
        super().__init__()
        name, revision = name_and_revision(settings.name)
        processor = json_file(settings.name, "preprocessor_config.json")
        if "image_mean" not in processor:
            raise SettingError("name", f"is {settings.name}, which has no image processor. Name an image model.")
        with quiet_transformers() as transformers:
            try:
                network, report = transformers.AutoModel.from_pretrained(
                    name, revision=revision, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
                )
            except (OSError, ValueError) as error:
                raise SettingError("name", f"cannot be loaded. {unreachable(settings.name, error)}") from None
        self.network: Any = getattr(network, "vision_model", network)
        # A classifier's weights may lack the pooler, which would then be random.
        self._has_pooler = not any("pooler" in key for key in report["missing_keys"])
        self._side = _side(processor)
        self.register_buffer("mean", torch.tensor(processor["image_mean"]).view(-1, 1, 1))
        self.register_buffer("deviation", torch.tensor(processor["image_std"]).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        resized = F.interpolate(images, (self._side, self._side), mode="bicubic", antialias=True).clamp(0, 1)
        output = self.network((resized - self.mean) / self.deviation)
        pooled = getattr(output, "pooler_output", None) if self._has_pooler else None
        features: Tensor = output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)
        return features


def _side(processor: dict[str, Any]) -> int:
    size = (processor.get("crop_size") if processor.get("do_center_crop") else None) or processor.get("size") or 224
    return int(next(iter(size.values())) if isinstance(size, dict) else size)
