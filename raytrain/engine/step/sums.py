"""Sums of a loss's terms that come out the same on any number of ranks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from raytrain.engine.distributed.group import Group
from raytrain.errors import TrainingError
from raytrain.tasks.task import Loss

COUNT = "count"


class MetricSums:
    """Keeps a running sum of each term for each slice or lane, and adds those up in the order of their indices."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._sums: dict[str, Tensor] = {}
        """This rank's sums, under the keys INDEX/NAME."""

    def add(self, index: int, terms: Mapping[str, Tensor]) -> None:
        for name, term in terms.items():
            if term.is_floating_point():
                _accumulate(self._sums, f"{index}/{name}", term.detach().double())
            else:  # Integers add up exactly in any order, so they all share one index.
                _accumulate(self._sums, f"0/{name}", term.long())

    def clear(self) -> None:
        self._sums = {}

    def totals(self) -> dict[str, Tensor]:
        """Returns each term's sum over all ranks. All of them must call it."""
        sums = self._all_gather()
        totals: dict[str, Tensor] = {}
        for key in sorted(sums, key=_index_and_name):
            _accumulate(totals, _index_and_name(key)[1], sums[key])
        return totals

    def state_dict(self) -> dict[str, Any]:
        """Gathers the sums of all ranks. All of them must call it."""
        return {"tensors": self._all_gather()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums = {
            key: value.to(self._group.device)
            for key, value in state["tensors"].items()
            if self._group.owns(_index_and_name(key)[0])
        }

    def _all_gather(self) -> dict[str, Tensor]:
        merged: dict[str, Tensor] = {}
        for sums in self._group.all_gather_tensors(self._sums):
            for key, value in sums.items():
                _accumulate(merged, key, value)
        return merged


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


def _accumulate(sums: dict[str, Tensor], key: str, value: Tensor) -> None:
    sums[key] = sums[key] + value if key in sums else value


def _index_and_name(key: str) -> tuple[int, str]:
    index, _, name = key.partition("/")
    return int(index), name
