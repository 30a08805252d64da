"""The CIFAR ResNet of He, Zhang, Ren and Sun (2016), section 4.2."""

from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.models import ResNetSettings
from raytrain.data.images.schema import ImageSchema
from raytrain.models.layers import BatchNorm, Normalize, convolution, global_average_pool


class ResNet(nn.Module):
    """A classifier with three stages of residual blocks. Each new stage halves the image and doubles the width."""

    def __init__(self, settings: ResNetSettings, schema: ImageSchema) -> None:
        super().__init__()
        widths = [settings.width * 2**stage for stage in range(3) for _ in range(settings.layers // 6)]
        self.normalize = Normalize(schema)
        self.stem = nn.Sequential(convolution(schema.shape.channels, widths[0]), BatchNorm(widths[0]), nn.ReLU(True))
        self.blocks = nn.Sequential(*map(Block, [widths[0], *widths], widths))
        self.output = nn.Linear(widths[-1], len(schema.classes))

    def forward(self, images: Tensor) -> Tensor:
        """Maps images (batch, channels, height, width) to logits (batch, classes)."""
        logits: Tensor = self.output(global_average_pool(self.blocks(self.stem(self.normalize(images)))))
        return logits


class Block(nn.Module):
    """A basic residual block. Where it widens, its shortcut subsamples and pads with zeros (the paper's option A)."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.added_channels = out_channels - in_channels
        self.first = convolution(in_channels, out_channels, stride=2 if self.added_channels else 1)
        self.first_norm = BatchNorm(out_channels)
        self.second = convolution(out_channels, out_channels)
        self.second_norm = BatchNorm(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        residual = F.relu(self.first_norm(self.first(x)), inplace=True)
        residual = self.second_norm(self.second(residual))
        if self.added_channels:
            half = self.added_channels // 2
            # Padding in this layout keeps the result channels-last.
            x = F.pad(x.movedim(1, 3)[:, ::2, ::2], (half, self.added_channels - half)).movedim(3, 1)
        return F.relu(residual.add_(x), inplace=True)
