"""The arithmetic that a model needs in a forward pass, for reporting utilisation."""

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from raytrain.tasks.modes import evaluation_mode


def counted_flops(model: nn.Module, inputs: Tensor) -> float:
    with evaluation_mode(model), torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(inputs)
    return float(counter.get_total_flops())


def token_flops(model: nn.Module, window: int) -> float:
    """As Chowdhery et al. (2022) count: two for each weight of a matrix, and attention over the whole window.

    torch's counter misses recurrent kernels.
    """
    weights = sum(
        each.numel()
        for module in model.modules()
        for each in module.parameters(recurse=False)
        if each.ndim > 1 and not isinstance(module, nn.Embedding)
    )
    config = getattr(model, "config", None)
    widths = getattr(model, "attention_widths", 0)
    widths = widths or getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0)
    return float(2 * weights + 4 * widths * window)
