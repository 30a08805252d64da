"""The backward pass of a phase's loss, which must reach no other phase's parameters."""

from torch import Tensor
from torch.autograd.graph import Node


def backward(loss: Tensor, own: list[Tensor], others: list[Tensor]) -> None:
    """Accumulates the gradients of the `own` parameters, and spares the work for the `others` where it can."""
    if not loss.requires_grad:
        return
    if not any(parameter.requires_grad for parameter in others):
        loss.backward()
    elif _has_reentrant_checkpoint(loss):  # It refuses a backward pass that names its inputs.
        loss.backward()
        for parameter in others:
            parameter.grad = None
    elif inputs := [parameter for parameter in own if parameter.requires_grad]:
        loss.backward(inputs=inputs)


def _has_reentrant_checkpoint(loss: Tensor) -> bool:
    pending: list[Node | None] = [loss.grad_fn]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            if type(node).__name__ == "CheckpointFunctionBackward":
                return True
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
    return False
