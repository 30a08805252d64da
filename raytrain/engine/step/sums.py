"""Metric sums that come out the same however their parts are spread over workers."""

from collections.abc import Mapping

import torch
from torch import Tensor

from raytrain.engine.distributed.group import Group
from raytrain.errors import TrainingError
from raytrain.tasks.task import Loss

COUNT = "count"


class Sums:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._parts: dict[tuple[int, str], Tensor] = {}

    def add(self, part: int, values: Mapping[str, Tensor]) -> None:
        """`part` is a slice or a lane. Integers add up exactly in any order, so they all share part 0."""
        for name, value in values.items():
            rounds = value.is_floating_point()
            key, value = (part if rounds else 0, name), value.detach().to(torch.float64 if rounds else torch.int64)
            self._parts[key] = self._parts[key] + value if key in self._parts else value

    def clear(self) -> None:
        self._parts = {}

    def gather(self) -> dict[str, Tensor]:
        """Every rank's parts, as a checkpoint stores them. All ranks must call this."""
        gathered: dict[str, Tensor] = {}
        for parts in self._group.all_gather_tensors(
            {f"{part}/{name}": sum for (part, name), sum in self._parts.items()}
        ):
            gathered.update({key: gathered[key] + value if key in gathered else value for key, value in parts.items()})
        return gathered

    def load(self, gathered: dict[str, Tensor]) -> None:
        self._parts = {
            key: value.to(self._group.device) for key, value in _parsed(gathered) if self._group.owns(key[0])
        }

    def totals(self) -> dict[str, Tensor]:
        """Each name's sum over all parts, in order. All ranks must call this."""
        totals: dict[str, Tensor] = {}
        for (_, name), value in _parsed(self.gather()):
            totals[name] = totals[name] + value if name in totals else value
        return totals


def terms_of(loss: Loss, device: torch.device) -> dict[str, Tensor]:
    if not isinstance(loss, Loss) or not isinstance(loss.total, Tensor) or loss.total.ndim:
        raise TrainingError(
            "A task's loss must return raytrain.Loss(total, count), where the total is a tensor of one number, summed "
            "over the rows; or raytrain.Loss.mean(mean, count)."
        )
    terms = {"loss": loss.total, COUNT: loss.count, **loss.terms}
    return {name: _on(device, term) for name, term in terms.items()}


def means_of(totals: Mapping[str, Tensor]) -> dict[str, float]:
    return {name: float(total.double() / totals[COUNT]) for name, total in totals.items() if _is_mean(name, total)}


def _on(device: torch.device, term: Tensor | float) -> Tensor:
    if isinstance(term, int | float):  # A copy from the host would wait for the device, and a fill does not.
        return torch.full((), term, dtype=torch.float64 if isinstance(term, float) else torch.int64, device=device)
    return torch.as_tensor(term, device=device).detach()


def _is_mean(name: str, total: Tensor) -> bool:
    return name != COUNT and total.ndim == 0


def _parsed(gathered: dict[str, Tensor]) -> list[tuple[tuple[int, str], Tensor]]:
    keyed = {(int(key.partition("/")[0]), key.partition("/")[2]): value for key, value in gathered.items()}
    return [(key, keyed[key]) for key in sorted(keyed)]
