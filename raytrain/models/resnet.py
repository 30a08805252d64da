"""The CIFAR ResNet of He, Zhang, Ren and Sun (2016), section 4.2."""

from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.models import ResNetSettings
from raytrain.data.images.schema import ImageSchema
from raytrain.models.layers import BatchNorm, Normalize, convolution, pooled


class ResNet(nn.Module):
    def __init__(self, settings: ResNetSettings, schema: ImageSchema) -> None:
        super().__init__()
        widths = [settings.width * 2**stage for stage in range(3) for _ in range(settings.layers // 6)]
        self.normalize = Normalize(schema)
        self.stem = nn.Sequential(convolution(schema.shape.channels, widths[0]), BatchNorm(widths[0]), nn.ReLU(True))
        self.blocks = nn.Sequential(*map(Block, [widths[0], *widths], widths))
        self.output = nn.Linear(widths[-1], len(schema.classes))

    def forward(self, images: Tensor) -> Tensor:
        """Logits (rows, classes) for images (rows, channels, height, width)."""
        logits: Tensor = self.output(pooled(self.blocks(self.stem(self.normalize(images)))))
        return logits


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.added = outputs - inputs
        self.first, self.first_norm = convolution(inputs, outputs, stride=2 if self.added else 1), BatchNorm(outputs)
        self.second, self.second_norm = convolution(outputs, outputs), BatchNorm(outputs)

    def forward(self, maps: Tensor) -> Tensor:
        change = self.second_norm(self.second(F.relu(self.first_norm(self.first(maps)), inplace=True)))
        if self.added:
            padding = self.added // 2, self.added - self.added // 2
            maps = F.pad(maps.movedim(1, 3)[:, ::2, ::2], padding).movedim(3, 1)  # This stays channels-last.
        return F.relu(change.add_(maps), inplace=True)
