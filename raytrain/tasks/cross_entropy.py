"""A language model's output layer and its loss, a few tokens at a time, so that a slice's logits are never held."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from raytrain.data.batches.tokens import IGNORE_INDEX
from raytrain.models.linear import Linear, tile_padding

_BLOCK_CLASSES = 128
# A chunk has this many logits, or more if that would leave too few tokens for an efficient product.
_CPU_CHUNK_LOGITS = 1 << 22
_GPU_CHUNK_LOGITS = 1 << 26
_COMPILED_GPU_CHUNK_LOGITS = 1 << 29  # Compiled code holds none of them in fp32.
_MIN_CHUNK_TOKENS = 128
_GPU_ALIGNMENT = 8


class Head(NamedTuple):
    """This maps features (tokens, width) to logits (tokens, classes)."""

    project: Callable[[Tensor], Tensor]
    classes: int

    @classmethod
    def of_logits(cls, logits: Tensor) -> "Head":
        """Returns the head for a model that has computed its logits itself."""
        return cls(torch.alias_copy, logits.shape[-1])

    def chunk_tokens(self, device: torch.device) -> int:
        if device.type == "cpu":
            return max(_MIN_CHUNK_TOKENS, _CPU_CHUNK_LOGITS // self.classes)
        logits = _COMPILED_GPU_CHUNK_LOGITS if torch.compiler.is_compiling() else _GPU_CHUNK_LOGITS
        return 1 << max(_MIN_CHUNK_TOKENS, logits // self.classes).bit_length() - 1  # A power of two fills its tiles.


def cross_entropy(features: Tensor, targets: Tensor, head: Head) -> tuple[Tensor, Tensor]:
    """Returns the summed loss of features (tokens, width) for targets (tokens,), and how many are predicted right."""
    layer: Any = head.project
    if type(layer) not in (nn.Linear, Linear) or layer._forward_hooks or layer._forward_pre_hooks:
        losses, correct = token_losses(features, targets, head)
        return losses.sum(), correct
    weight = layer.weight
    bias = layer.bias
    device = features.device.type
    is_autocast = torch.is_autocast_enabled(device) and weight.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if is_autocast else weight.dtype
    wanted = [torch.is_grad_enabled() and part is not None and part.requires_grad for part in (features, weight, bias)]
    size = head.chunk_tokens(features.device)
    with torch.autocast(device, enabled=False):
        total, correct = _LinearCrossEntropy.apply(features, weight, bias, targets, dtype, size, *wanted)  # type: ignore[no-untyped-call]
    return total, correct


def token_losses(features: Tensor, targets: Tensor, head: Head) -> tuple[Tensor, Tensor]:
    """Returns each token's loss (tokens,) under any head, and how many are right. Backward recomputes the logits."""

    def score(rows: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = head.project(rows)
        losses = F.cross_entropy(logits.to(_wide(logits.dtype)), labels, reduction="none", ignore_index=IGNORE_INDEX)
        return losses, (argmax(logits.detach()) == labels).sum()

    size = head.chunk_tokens(features.device)
    if len(features) <= size:
        return score(features, targets)
    chunks = zip(features.split(size), targets.split(size), strict=True)
    losses, correct = zip(*(checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks), strict=True)
    return torch.cat(losses), torch.stack(correct).sum()


class _LinearCrossEntropy(torch.autograd.Function):
    """Takes the gradients of the summed loss in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        context: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        dtype: torch.dtype,
        size: int,
        for_features: bool,
        for_weight: bool,
        for_bias: bool,
    ) -> tuple[Tensor, Tensor]:
        wide = _wide(dtype)
        classes = len(weight)
        padding = tile_padding(weight) or (-classes % _GPU_ALIGNMENT if weight.is_cuda else 0)
        matrix = _padded(weight.to(dtype), padding)
        offsets = None if bias is None else _padded(bias.to(dtype), padding)
        totals = []
        correct = []
        to_features = []
        to_weight = None
        to_bias = None
        for rows, labels in zip(features.to(dtype).split(size), targets.split(size), strict=True):
            logits = F.linear(rows, matrix, offsets)  # (tokens, classes)
            if padding:
                logits[:, classes:] = -torch.inf
            correct.append((argmax(logits) == labels).sum())
            counts = (labels != IGNORE_INDEX)[:, None]
            labels = labels.clamp(min=0)[:, None]
            losses, errors = _losses_and_errors(logits, labels, for_features or for_weight or for_bias)
            del logits
            totals.append(losses.where(counts, 0).sum())
            if for_features:
                to_features.append((errors @ matrix).where(counts, 0))
            if for_weight:
                to_weight = _plus_product(to_weight, errors.T, rows.where(counts, 0), wide)
            if for_bias:
                to_bias = _plus_product(to_bias, counts.T.to(dtype), errors, wide)
        to_weight = None if to_weight is None else to_weight[:classes]
        to_bias = None if to_bias is None else to_bias[0, :classes]
        context.save_for_backward(torch.cat(to_features) if for_features else None, to_weight, to_bias)
        right = torch.stack(correct).sum()
        context.mark_non_differentiable(right)
        return torch.stack(totals).sum(), right

    @staticmethod
    def backward(context: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        to_features, to_weight, to_bias = (
            None if gradient is None else gradient.to(scale.dtype) * scale for gradient in context.saved_tensors
        )
        return to_features, to_weight, to_bias, *[None] * 6


def _losses_and_errors(logits: Tensor, labels: Tensor, wants_errors: bool) -> tuple[Tensor, Tensor]:
    """Returns the losses (tokens, 1), and if they are wanted their gradients by the logits (tokens, classes)."""
    wide = _wide(logits.dtype)
    if torch.compiler.is_compiling():  # This becomes one kernel, which reads the logits twice and writes the errors.
        widened = logits.to(wide)
        largest = widened.amax(1, keepdim=True)
        normalizers = largest + (widened - largest).exp().sum(1, keepdim=True).log()
        is_label = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device) == labels.int()
        errors = (logits - normalizers).exp() - is_label.to(wide)
        return normalizers - logits.gather(1, labels), errors.to(logits.dtype)
    log_probabilities = logits.log_softmax(1, wide)
    losses = -log_probabilities.gather(1, labels)
    if not wants_errors:
        return losses, logits
    # With a tensor to add, a GPU's deterministic kernel would sort the labels first.
    return losses, log_probabilities.exp_().scatter_(1, labels, -1, reduce="add").to(logits.dtype)


def _padded(tensor: Tensor, rows: int) -> Tensor:
    return F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, rows)) if rows else tensor


def argmax(logits: Tensor) -> Tensor:
    """Gives `logits.argmax(1)` for logits (tokens, vocabulary), with the same answer for ties and NaNs.

    On a CPU argmax is a scalar loop and amax is vectorised, so amax first finds the block that holds the maximum.
    """
    classes = logits.shape[1]
    if classes < 4 * _BLOCK_CLASSES or logits.device.type != "cpu":
        return logits.argmax(1)
    whole_blocks = logits.unfold(1, _BLOCK_CLASSES, _BLOCK_CLASSES).amax(2)  # (tokens, blocks)
    last_block = logits[:, -_BLOCK_CLASSES:].amax(1, keepdim=True)  # It overlaps, so that nothing is padded.
    block = torch.cat([whole_blocks, last_block], 1).argmax(1)
    start = (block * _BLOCK_CLASSES).clamp(max=classes - _BLOCK_CLASSES)
    return start + logits.gather(1, start[:, None] + torch.arange(_BLOCK_CLASSES)).argmax(1)


def _plus_product(total: Tensor | None, left: Tensor, right: Tensor, wide: torch.dtype) -> Tensor:
    """Adds a product to a running total that is kept in the wide type."""
    if total is None:
        return (left @ right).to(wide)
    return total.addmm_(left, right) if left.dtype == wide else total.add_(left @ right)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
