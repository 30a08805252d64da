"""State that a task carries from step to step. It belongs to rows of the global batch, whoever holds them."""

from typing import Any

from torch import Tensor

from raytrain.engine.distributed.group import Group
from raytrain.errors import TrainingError
from raytrain.nested import pack, unpack

Tensors = dict[str, Tensor]


class Carry:
    def __init__(self, group: Group, slice_size: int) -> None:
        self._group, self._slice_size = group, slice_size
        self.layout: str | None = None
        """None for tensors in one flat dict."""
        self._slices: dict[int, Tensors] = {}

    def clear(self) -> None:
        self._slices = {}

    def zero_unless(self, keep: Tensor) -> None:
        for tensors in self._slices.values():
            tensors.update({name: tensor.where(keep, tensor.new_zeros(())) for name, tensor in tensors.items()})

    def get(self, index: int, rows: int) -> Any:
        """An epoch's last batch may be short."""
        if (tensors := self._slices.get(index)) is None:
            return None
        tensors = {name: tensor[:rows] for name, tensor in tensors.items()}
        return unpack(self.layout, tensors) if self.layout else tensors

    def put(self, index: int, rows: int, state: Any) -> None:
        self.layout, tensors = packed_rows(state, rows)
        self._slices[index] = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}

    def gather(self) -> Tensors:
        """All ranks must call this."""
        own = {f"{index:09d}/{name}": rows for index, tensors in self._slices.items() for name, rows in tensors.items()}
        return self._group.all_gather_rows(own)

    def scatter(self, layout: str | None, gathered: Tensors) -> None:
        self.layout = layout
        for name, whole in gathered.items():
            for index, rows in enumerate(whole.split(self._slice_size)):
                if self._group.owns(index):
                    self._slices.setdefault(index, {})[name] = rows.to(self._group.device, copy=True)


def packed_rows(state: Any, rows: int) -> tuple[str, Tensors]:
    try:
        layout, tensors = pack(state, "The carry", numbers=False)
    except TypeError as error:
        raise TrainingError(str(error)) from None
    for name, tensor in tensors.items():
        if tensor.shape[:1] != (rows,):
            raise TrainingError(
                f"The carry{f' at {name}' * bool(name)} has the shape {tuple(tensor.shape)}, and its slice has {rows} "
                "rows. Put the rows first, as transpose(0, 1) does for an LSTM's state."
            )
    return layout, tensors
