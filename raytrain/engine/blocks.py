"""Finds a model's blocks: the repeated modules that are recomputed, or gathered, one at a time."""

from collections.abc import Iterator

from torch import nn


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the members of the outermost lists of modules. A single layer of a Sequential would save nothing."""
    for child in module.children():
        is_member = isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(child, nn.ModuleList)
        is_compound = isinstance(module, nn.ModuleList) or len(list(child.children())) > 0
        if is_member and is_compound and list(child.parameters()):
            yield child
        else:
            yield from blocks_of(child)
