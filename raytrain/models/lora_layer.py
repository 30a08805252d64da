"""A quicker forward pass for PEFT's adapted linear layer. Importing this module needs PEFT."""

from typing import Any

from peft.tuners.lora import Linear
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from raytrain.models.lora import ADAPTER


class AdaptedLinear(Linear):
    """Adds the adapter's result within its matrix product, in the type that the base computes in.

    PEFT's own keeps a widened copy of the input for each layer, and makes three more passes over the output.
    """

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or self.merged or self.disable_adapters or self.active_adapters != [ADAPTER]:
            return super().forward(x, *args, **kwargs)
        adapter: Any = self
        inputs = x.reshape(-1, x.shape[-1])  # (tokens, inputs)
        outputs: Tensor = self.base_layer(inputs)
        down = adapter.lora_A[ADAPTER].weight.to(outputs.dtype)
        up = adapter.lora_B[ADAPTER].weight.to(outputs.dtype)
        reduced = F.linear(self.lora_dropout[ADAPTER](inputs), down)  # (tokens, rank)
        outputs.addmm_(reduced * self.scaling[ADAPTER], up.T)
        return outputs.view(*x.shape[:-1], outputs.shape[-1])


def speed_up(model: nn.Module) -> None:
    """Gives it to those of the model's adapted layers whose base is known to take its rows flattened."""
    for module in model.modules():
        if type(module) is Linear and type(module.base_layer) in (nn.Linear, Conv1D):
            module.__class__ = AdaptedLinear
