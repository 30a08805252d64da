"""Writes the weights alone, under the model's own names, as safetensors or npz."""

from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from raytrain.engine.distributed.group import host_copy
from raytrain.nested import Tensors


def write_safetensors(weights: Tensors, path: Path) -> None:
    path.write_bytes(safetensors.torch.save(host_copy(weights), {"format": "pt"}))


def write_npz(weights: Tensors, path: Path) -> None:
    """Writes an .npz file. NumPy has no bf16, so such tensors become fp32."""
    arrays = {
        name: (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy() for name, tensor in weights.items()
    }
    with path.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)
