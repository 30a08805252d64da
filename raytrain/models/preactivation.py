"""ResNets whose blocks normalise first (He et al., 2016): ResNet-18, and the wide ones of Zagoruyko and Komodakis."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.models import PreActivationSettings, WideResNetSettings
from raytrain.data.images.schema import ImageSchema
from raytrain.models.layers import BatchNorm, Normalize, convolution, global_average_pool


def preactivation_resnet18(settings: PreActivationSettings, schema: ImageSchema) -> nn.Module:
    widths = [settings.width * 2**stage for stage in range(4)]
    return PreActivationResNet(schema, settings.width, widths, blocks_per_stage=2, dropout=0.0)


def wide_resnet(settings: WideResNetSettings, schema: ImageSchema) -> nn.Module:
    widths = [width * settings.widen for width in (16, 32, 64)]
    return PreActivationResNet(schema, 16, widths, settings.layers // 6, settings.dropout)


class PreActivationResNet(nn.Module):
    """A classifier with one stage of residual blocks for each width. Every stage but the first halves the image."""

    def __init__(
        self, schema: ImageSchema, stem_width: int, widths: list[int], blocks_per_stage: int, dropout: float
    ) -> None:
        super().__init__()
        self.normalize = Normalize(schema)
        self.stem = convolution(schema.shape.channels, stem_width)
        self.blocks = nn.Sequential()
        for stage, (in_channels, width) in enumerate(pairwise([stem_width, *widths])):
            self.blocks.append(Block(in_channels, width, 2 if stage > 0 else 1, dropout))
            self.blocks.extend(Block(width, width, 1, dropout) for _ in range(blocks_per_stage - 1))
        self.norm = BatchNorm(widths[-1])
        self.output = nn.Linear(widths[-1], len(schema.classes))

    def forward(self, images: Tensor) -> Tensor:
        """Maps images (batch, channels, height, width) to logits (batch, classes)."""
        x = self.blocks(self.stem(self.normalize(images)))
        logits: Tensor = self.output(global_average_pool(F.relu(self.norm(x))))
        return logits


class Block(nn.Module):
    """A residual block of two norm-ReLU-convolution layers, with a projection shortcut where the shape changes."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.stride = stride
        self.first_norm = BatchNorm(in_channels)
        self.first = convolution(in_channels, out_channels, stride=stride)
        self.second_norm = BatchNorm(out_channels)
        self.second = convolution(out_channels, out_channels)
        self.shortcut = convolution(in_channels, out_channels, 1) if in_channels != out_channels or stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        activated = F.relu(self.first_norm(x), inplace=True)
        residual = F.relu(self.second_norm(self.first(activated)), inplace=True)
        residual = F.dropout(residual, self.dropout, self.training)
        if self.shortcut:
            # On CPUs, torch 2.13 corrupts memory in the backward pass of a strided 1×1 convolution with few channels.
            x = self.shortcut(activated[:, :, :: self.stride, :: self.stride])
        output: Tensor = self.second(residual) + x
        return output
