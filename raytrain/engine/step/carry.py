"""The carry: tensors that a task passes from one step to the next, such as an LSTM's hidden state."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from raytrain.engine.distributed.group import Group
from raytrain.engine.step.sums import BySlice
from raytrain.errors import TrainingError
from raytrain.nested import pack, unpack


class Packed(NamedTuple):
    """Holds one slice's carry: how the task nests its tensors, and those tensors by name."""

    layout: str
    tensors: dict[str, Tensor]


class Carry:
    """Holds the carry of this rank's slices.

    It belongs to rows of the global batch, not to a rank, so it is saved by row and survives a resize.
    """

    def __init__(self, group: Group, slice_size: int, own: range) -> None:
        self._group = group
        self._slice_size = slice_size
        self._own = own
        self._layout: str | None = None
        """How the task nests the tensors. None stands for one flat dict."""
        self.slices: BySlice = {}
        """For each slice's index, its tensors (rows, ...) by name."""

    def get(self, index: int, rows: int) -> Any:
        """Returns the carry of a slice's first `rows` rows, since an epoch's last batch may be short."""
        if index not in self.slices:
            return None
        tensors = {name: tensor[:rows] for name, tensor in self.slices[index].items()}
        return unpack(self._layout, tensors) if self._layout else tensors

    def shapes(self) -> Hashable:
        tensors = [(index, name, each) for index, named in self.slices.items() for name, each in named.items()]
        return self._layout, tuple((index, name, each.shape, each.dtype) for index, name, each in tensors)

    def replace(self, slices: BySlice, returned: Iterable[Packed | None]) -> None:
        """Takes over new tensors, which nest as in the carries that the task has `returned`."""
        self.slices = slices
        for carry in filter(None, returned):
            self._layout = carry.layout

    def clear(self) -> None:
        self.slices = {}

    def state_dict(self) -> dict[str, Any]:
        """Joins the rows of the whole batch on rank 0. All ranks must call it."""
        own = {f"{index:09d}/{name}": rows for index, tensors in self.slices.items() for name, rows in tensors.items()}
        return {"tensors": self._group.gather_rows(own), "values": self._layout}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Cuts the rows of the whole batch into slices, and keeps this rank's."""
        self._layout = state.get("values")
        self.clear()
        for name, whole in state["tensors"].items():
            for index, rows in enumerate(whole.split(self._slice_size)):
                if index in self._own:
                    self.slices.setdefault(index, {})[name] = rows.to(self._group.device, copy=True)


def pack_carry(carry: Any, rows: int) -> Packed:
    """Returns the layout and the tensors of a slice's carry, after checking that each has the rows first."""
    try:
        layout, tensors = pack(carry, "The carry", numbers=False)
    except TypeError as error:
        raise TrainingError(str(error)) from None
    for name, tensor in tensors.items():
        if tensor.shape[:1] != (rows,):
            subject = f"The carry at {name}" if name else "The carry"
            raise TrainingError(
                f"{subject} has the shape {tuple(tensor.shape)}, and its slice has {rows} rows. "
                "Put the rows first, as transpose(0, 1) does for an LSTM's state."
            )
    return Packed(layout, {name: tensor.detach().contiguous() for name, tensor in tensors.items()})
