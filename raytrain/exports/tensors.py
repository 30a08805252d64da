"""The weights alone, under the model's own names."""

from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from raytrain.engine.checkpoint.weights import Tensors
from raytrain.engine.distributed.group import host_copy


def write_safetensors(weights: Tensors, path: Path) -> None:
    path.write_bytes(safetensors.torch.save(host_copy(weights), {"format": "pt"}))


def write_npz(weights: Tensors, path: Path) -> None:
    """NumPy has no bf16, so such tensors become fp32."""
    with path.open("wb") as file:
        arrays = {
            name: (each.float() if each.dtype == torch.bfloat16 else each).numpy() for name, each in weights.items()
        }
        np.savez(file, allow_pickle=False, **arrays)
