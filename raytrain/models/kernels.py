"""Faster kernels for a linear layer and for argmax.

Each is chosen by shape and hardware, never by timing, so that runs repeat.
"""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Below this many multiplications, rearranging the weights costs oneDNN more than it gains.
_LARGE_PRODUCT = 1 << 24
_GPU_TILE = 64


class Linear(nn.Linear):
    """An nn.Linear that pads a large unaligned output on GPUs, and uses oneDNN where MKL is slow."""

    def forward(self, inputs: Tensor) -> Tensor:
        rows = self.out_features
        if inputs.is_cuda and rows % 8 and rows > 64 * _GPU_TILE:
            # Tensor cores need aligned rows, and a vocabulary is rarely aligned.
            bias = None if self.bias is None else F.pad(self.bias, (0, -rows % _GPU_TILE))
            return F.linear(inputs, F.pad(self.weight, (0, 0, 0, -rows % _GPU_TILE)), bias)[..., :rows]
        if _is_eager_cpu_fp32(inputs) and inputs.numel() * rows >= _LARGE_PRODUCT and _mkl_is_slow():
            outputs: Tensor = _OneDnnLinear.apply(inputs.flatten(0, -2), self.weight, self.bias)  # type: ignore[no-untyped-call]
            return outputs.view(*inputs.shape[:-1], rows)
        return super().forward(inputs)


def argmax(logits: Tensor) -> Tensor:
    """Returns each row's argmax. On CPUs, NumPy's uses vector instructions and torch's does not."""
    logits = logits.detach()
    return torch.from_numpy(logits.numpy().argmax(1)) if _is_eager_cpu_fp32(logits) else logits.argmax(1)


class _OneDnnLinear(torch.autograd.Function):
    """Computes a linear layer, and the gradient of its input, with oneDNN."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return _onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = gradients
        inputs, weight = ctx.saved_tensors
        needs_grad = ctx.needs_input_grad
        linear = F.linear if torch.is_grad_enabled() else _onednn_linear  # A second derivative needs autograd.
        return (
            linear(gradient, weight.T) if needs_grad[0] else None,
            gradient.T @ inputs if needs_grad[1] else None,
            gradient.sum(0) if needs_grad[2] else None,
        )


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs


def _is_eager_cpu_fp32(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch._C._is_tracing() or torch.is_autocast_enabled("cpu"):
        return False
    return tensor.is_cpu and tensor.dtype == torch.float32 and tensor.ndim > 1


@functools.cache
def _mkl_is_slow() -> bool:
    """Whether this is an AMD CPU with AVX-512, which MKL leaves unused."""
    cpuinfo = Path("/proc/cpuinfo")
    is_amd = cpuinfo.exists() and "AuthenticAMD" in cpuinfo.read_text()
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
