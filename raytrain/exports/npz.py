"""Writes the weights alone, under the model's own names, as npz."""

from pathlib import Path

import numpy as np
import torch

from raytrain.nested import Tensors


def write_npz(weights: Tensors, path: Path) -> None:
    """Writes an .npz file, for which NumPy converts a tensor at a time. It has no bf16, so that becomes fp32."""
    arrays = {name: tensor.float() if tensor.dtype == torch.bfloat16 else tensor for name, tensor in weights.items()}
    with path.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)
