"""The `eval.features` section."""

from typing import Literal

from pydantic import Field

from raytrain.config.fields import Text
from raytrain.config.section import Choice, Custom


class FeatureSettings(Choice):
    """The model in whose features a GAN's FID and KID are measured. Without it, they are not."""

    kind: str = "inception"


class InceptionFeatureSettings(FeatureSettings):
    """The Inception network of 2015 that papers use, from torch-fidelity."""

    target = "raytrain.models.image_features:InceptionFeatures"
    kind: Literal["inception"] = "inception"
    weights: Text | None = Field(
        None, description="A path or URL of its weights. Unset: those that torch-fidelity publishes on GitHub."
    )


class HuggingFaceFeatureSettings(FeatureSettings):
    """The pooled output of an image model from transformers."""

    target = "raytrain.models.image_features:HuggingFaceFeatures"
    kind: Literal["huggingface"] = "huggingface"
    name: Text = Field(
        "facebook/dinov2-small", description="A model on the hub, perhaps with `@revision`, or a folder."
    )


class CustomFeatureSettings(FeatureSettings, Custom):
    """Your own module, or a function that makes one. It maps images from 0 to 1 to features (rows, features)."""
