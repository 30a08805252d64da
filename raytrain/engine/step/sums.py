"""Sums of a loss's terms that come out the same on any number of ranks."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from raytrain.engine.distributed.group import Group
from raytrain.engine.distributed.tree import Subtree, Tree, add_by_key
from raytrain.errors import TrainingError
from raytrain.tasks.task import Loss

COUNT = "count"

BySlice = dict[int, dict[str, Tensor]]
"""Tensors by name, for each slice's index."""


class MetricSums:
    """Keeps a running sum of each term for each slice or lane, and adds those up in the tree."""

    def __init__(self, group: Group, count: int, in_turn: bool = False) -> None:
        """There are `count` slices or lanes in all, which the ranks take in runs or `in_turn`."""
        self._group = group
        self._count = count
        self._in_turn = in_turn
        self._own = group.share(count, in_turn)
        self.clear()

    def add(self, index: int, terms: dict[str, Tensor]) -> None:
        self._add_to(self.sums, index, terms)

    def plus(self, terms: BySlice) -> BySlice:
        """Returns the sums with these terms added, and leaves its own as they are."""
        sums = {index: dict(named) for index, named in self.sums.items()}
        for index, named in terms.items():
            self._add_to(sums, index, named)
        return sums

    def clear(self) -> None:
        self.sums: BySlice = {index: {} for index in self._own}

    def totals(self) -> dict[str, Tensor]:
        """Returns each term's sum over all ranks, on the host. All of them must call it."""
        leaves = [
            Subtree(index, 1, {name: value.cpu().numpy() for name, value in sums.items()})
            for index, sums in self.sums.items()
        ]
        if self._in_turn:  # No rank has neighbours to add.
            leaves = sorted(self._group.reduce_object(leaves, operator.add), key=lambda leaf: leaf.start)
            leaves = leaves if self._group.rank == 0 else []
        totals = self._group.sum_subtrees(Tree(add_by_key, leaves).subtrees, add_by_key)
        return {name: torch.tensor(totals[name]) for name in sorted(totals)}

    def state_dict(self) -> dict[str, Any]:
        """Gathers the sums on rank 0, as INDEX/NAME. All ranks must call it."""
        own = {f"{index}/{name}": value for index, sums in self.sums.items() for name, value in sums.items()}
        return {"tensors": self._group.gather_tensors(own)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.clear()
        for key, value in state["tensors"].items():
            number, _, name = key.partition("/")
            index = min(int(number), self._count - 1)  # There may have been more slices.
            if index in self._own:
                self.add(index, {name: value.to(self._group.device)})

    def _add_to(self, by_slice: BySlice, index: int, terms: dict[str, Tensor]) -> None:
        for name, term in terms.items():
            # Integers add up exactly in any order, so a rank needs only one confusion matrix.
            is_table = term.ndim > 0 and not term.is_floating_point()
            sums = by_slice[self._own.start if is_table else index]
            wide = torch.float64 if term.is_floating_point() else torch.int64
            sums[name] = sums[name] + term if name in sums else term.to(wide, copy=True)


def terms_of(loss: Loss, device: torch.device) -> dict[str, Tensor]:
    """Checks what a task's loss returned, and gives its total, its count and its other terms as detached tensors."""
    if not isinstance(loss, Loss) or not isinstance(loss.total, Tensor) or loss.total.ndim:
        raise TrainingError(
            "A task's loss must return raytrain.Loss(total, count), where the total is a tensor of one number, summed "
            "over the rows; or raytrain.Loss.mean(mean, count)."
        )
    terms = {"loss": loss.total, COUNT: loss.count, **loss.terms}
    return {name: _as_tensor(term, device) for name, term in terms.items()}


def means_of(totals: Mapping[str, Tensor]) -> dict[str, float]:
    """Divides each scalar total by the count."""
    return {
        name: float(total.double() / totals[COUNT])
        for name, total in totals.items()
        if name != COUNT and total.ndim == 0
    }


def _as_tensor(term: Tensor | float, device: torch.device) -> Tensor:
    if isinstance(term, int | float):  # A copy from the host would wait for the device, and a fill does not.
        return torch.full((), term, dtype=torch.float64 if isinstance(term, float) else torch.int64, device=device)
    return torch.as_tensor(term, device=device).detach()
