"""The small MNIST network of Wong, Rice and Kolter (2020). Like theirs, it reads raw pixels."""

from torch import Tensor, nn

from raytrain.config.models import ConvNetSettings
from raytrain.config.section import SettingError
from raytrain.data.images.schema import ImageSchema


class ConvNet(nn.Module):
    """A classifier with two strided convolutions and one hidden layer."""

    def __init__(self, settings: ConvNetSettings, schema: ImageSchema) -> None:
        super().__init__()
        height, width, channels = schema.shape
        if min(height, width) < 4:
            raise SettingError("kind", f"needs images of at least 4×4, and these are {height}×{width}. Set data.size.")
        self.first = nn.Conv2d(channels, settings.width, 4, 2, 1)
        self.second = nn.Conv2d(settings.width, 2 * settings.width, 4, 2, 1)
        self.hidden = nn.Linear(2 * settings.width * (height // 4) * (width // 4), settings.hidden)
        self.output = nn.Linear(settings.hidden, len(schema.classes))

    def forward(self, images: Tensor) -> Tensor:
        """Maps images (batch, channels, height, width) to logits (batch, classes)."""
        features = self.second(self.first(images).relu()).relu()  # (batch, channels, height / 4, width / 4)
        logits: Tensor = self.output(self.hidden(features.flatten(1)).relu())
        return logits
