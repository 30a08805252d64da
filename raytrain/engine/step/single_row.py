"""Batch normalisation within one slice, which may be as short as one row."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.errors import InputError


@contextlib.contextmanager
def single_row_batch_norm() -> Iterator[None]:
    """Lets a batch norm train on one value per channel, which torch refuses. All other calls are unchanged.

    It normalises such a value with its running statistics, and leaves them alone. If it keeps none, the value is its
    own mean, and the output is the bias.
    """
    kernel = torch.batch_norm

    def batch_norm(inputs: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any) -> Any:
        if training and mean is not None and inputs.numel() == inputs.shape[1]:
            # The backward pass reads the statistics, and a later call on more values may have moved them by then.
            return kernel(inputs, weight, bias, mean.clone(), variance.clone(), False, *rest)
        return kernel(inputs, weight, bias, mean, variance, training, *rest)

    # These are the two calls that F.batch_norm makes. A TorchFunctionMode is off during `backward`, so it would miss
    # the recomputation of a checkpoint.
    with mock.patch.object(F, "_verify_batch_size"), mock.patch("torch.batch_norm", batch_norm):
        yield


def require_independent_slices(model: nn.Module, workers: int) -> None:
    """Refuses a model whose layers would exchange statistics between `workers` workers in the middle of a slice."""
    for name, module in model.named_modules():
        if isinstance(module, nn.SyncBatchNorm) and module.training and workers > 1:
            raise InputError(
                f"The model's {name or 'top module'} is a SyncBatchNorm, whose result would depend on the number of "
                "workers. Use BatchNorm1d, 2d or 3d, which load the same weights. Their statistics cover the "
                "train.micro_batch_size rows of a slice."
            )
