"""Shards an optimizer's state across the ranks, for `train.shard_optimizer`."""

from typing import Any

from raytrain.engine.distributed.group import Group
from raytrain.optim.optimizer import Optimizer


class OptimizerShards:
    """Gives each parameter to one rank, which updates it and keeps its state, as ZeroRedundancyOptimizer does.

    Parameters stay whole, since flat shards would change the rounding.
    """

    def __init__(self, optimizer: Optimizer, group: Group) -> None:
        self._optimizer = optimizer
        self._group = group
        self._names: list[list[str]] = [[] for _ in range(group.world_size)]
        sizes = [0] * group.world_size
        # The largest parameter that is left goes to the rank that has the least so far. Frozen ones come last: they
        # need an owner in case they thaw, and must not upset the balance of those that train.
        by_size = sorted(optimizer.parameters.items(), key=lambda item: (not item[1].requires_grad, -item[1].numel()))
        for name, parameter in by_size:
            rank = sizes.index(min(sizes))
            self._names[rank].append(name)
            sizes[rank] += parameter.numel()
        optimizer.update_only(set(self._names[group.rank]))

    def broadcast_parameters(self) -> None:
        """Sends each rank's updated parameters to the others. Those are the ones that still hold a gradient."""
        parameters = self._optimizer.parameters
        for rank, names in enumerate(self._names):
            updated = [parameters[name] for name in names if parameters[name].grad is not None]
            self._group.broadcast_tensors(updated, rank)

    def state_dict(self) -> dict[str, Any]:
        """Gathers the whole state on rank 0, so that a checkpoint resumes on any number of ranks. All must call it."""
        state = self._optimizer.state_dict()
        return state | {"tensors": self._group.gather_tensors(state["tensors"])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes the whole state, of which the optimizer keeps this rank's shard."""
        self._optimizer.load_state_dict(state)
