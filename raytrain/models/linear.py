"""A linear layer that suits a GPU's tensor cores. The choice goes by shape, never by timing, so that runs repeat."""

from torch import Tensor, nn
from torch.nn import functional as F

_GPU_TILE = 64


class Linear(nn.Linear):
    """An nn.Linear that pads a large output on GPUs. Tensor cores need aligned rows, and a vocabulary rarely is."""

    def forward(self, inputs: Tensor) -> Tensor:
        if padding := tile_padding(self.weight):
            bias = None if self.bias is None else F.pad(self.bias, (0, padding))
            return F.linear(inputs, F.pad(self.weight, (0, 0, 0, padding)), bias)[..., : self.out_features]
        return super().forward(inputs)


def tile_padding(weight: Tensor) -> int:
    """Counts the rows that are worth adding to a weight (outputs, inputs)."""
    rows = len(weight)
    return -rows % _GPU_TILE if weight.is_cuda and rows % 8 and rows > 64 * _GPU_TILE else 0
