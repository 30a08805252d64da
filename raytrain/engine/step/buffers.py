"""A model's buffers, such as BatchNorm's running statistics, during one update."""

from torch import Tensor, nn

from raytrain.engine.distributed.group import Group, flatten, unflatten_into


class Buffers:
    """Makes an update change the buffers in the same way on any number of ranks.

    Every slice starts from the buffers that the update began with, and the result of slice 0 is kept. A skipped update
    leaves them as they were. Make one at the start of each update.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._before = flatten(model.buffers())
        self._after = self._before

    def reset(self) -> None:
        """Undoes what the last slice did to the buffers."""
        if self._before:
            unflatten_into(self._model.buffers(), self._before)

    def capture(self) -> None:
        """Copies the buffers as this rank's first slice has left them."""
        if self._before:
            self._after = flatten(self._model.buffers())

    def broadcast(self, group: Group) -> None:
        """Replaces each rank's copy with that of rank 0, which ran slice 0."""
        group.broadcast_flat(self._after)

    def commit(self, finite: Tensor) -> None:
        """Gives the model slice 0's buffers, or its old ones if the update was skipped. The device decides."""
        if self._before:
            chosen = {dtype: self._after[dtype].where(finite, before) for dtype, before in self._before.items()}
            unflatten_into(self._model.buffers(), chosen)
