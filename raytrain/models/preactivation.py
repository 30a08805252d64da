"""ResNets whose blocks normalise first (He et al., 2016): ResNet-18, and the wide ones of Zagoruyko and Komodakis."""

from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.models import PreActivationSettings, WideResNetSettings
from raytrain.data.images.schema import ImageSchema
from raytrain.models.layers import BatchNorm, Normalize, convolution, pooled


def preactivation_resnet18(settings: PreActivationSettings, schema: ImageSchema) -> nn.Module:
    return PreActivationResNet(schema, settings.width, [settings.width * 2**stage for stage in range(4)], 2, 0.0)


def wide_resnet(settings: WideResNetSettings, schema: ImageSchema) -> nn.Module:
    widths = [width * settings.widen for width in (16, 32, 64)]
    return PreActivationResNet(schema, 16, widths, settings.layers // 6, settings.dropout)


class PreActivationResNet(nn.Module):
    def __init__(self, schema: ImageSchema, stem: int, widths: list[int], blocks: int, dropout: float) -> None:
        super().__init__()
        self.normalize = Normalize(schema)
        self.stem = convolution(schema.shape.channels, stem)
        self.blocks = nn.Sequential()
        for stage, (inputs, width) in enumerate(zip([stem, *widths], widths, strict=False)):
            self.blocks.append(Block(inputs, width, 2 if stage else 1, dropout))
            self.blocks.extend(Block(width, width, 1, dropout) for _ in range(blocks - 1))
        self.norm = BatchNorm(widths[-1])
        self.output = nn.Linear(widths[-1], len(schema.classes))

    def forward(self, images: Tensor) -> Tensor:
        """Logits (rows, classes) for images (rows, channels, height, width)."""
        maps = self.blocks(self.stem(self.normalize(images)))
        logits: Tensor = self.output(pooled(F.relu(self.norm(maps))))
        return logits


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, dropout: float) -> None:
        super().__init__()
        self.dropout, self.stride = dropout, stride
        self.first_norm, self.first = BatchNorm(inputs), convolution(inputs, outputs, stride=stride)
        self.second_norm, self.second = BatchNorm(outputs), convolution(outputs, outputs)
        self.shortcut = convolution(inputs, outputs, 1) if inputs != outputs or stride > 1 else None

    def forward(self, maps: Tensor) -> Tensor:
        active = F.relu(self.first_norm(maps), inplace=True)
        inner = F.dropout(F.relu(self.second_norm(self.first(active)), inplace=True), self.dropout, self.training)
        if self.shortcut:
            # On CPUs, torch 2.13 corrupts memory in the backward pass of a strided 1×1 convolution with few channels.
            maps = self.shortcut(active[:, :, :: self.stride, :: self.stride])
        result: Tensor = self.second(inner) + maps
        return result
