"""Shares an optimizer's state among the workers, by whole parameters. Flat shards would change the rounding."""

import safetensors.torch

from raytrain.engine.checkpoint.weights import Tensors
from raytrain.engine.distributed.group import Group, host_copy
from raytrain.optim.optimizer import Parameters


class Shards:
    def __init__(self, parameters: Parameters, group: Group) -> None:
        self._group = group
        self._held: list[Parameters] = [{} for _ in range(group.world_size)]
        loads = [0] * group.world_size
        for name in sorted(parameters, key=lambda name: -parameters[name].numel()):
            rank = loads.index(min(loads))
            self._held[rank][name], loads[rank] = parameters[name], loads[rank] + parameters[name].numel()
        self.own = set(self._held[group.rank])

    def broadcast_parameters(self) -> None:
        """After an update, each worker hands the others its parameters."""
        for rank, held in enumerate(self._held):
            self._group.broadcast_tensors(rank, (each for each in held.values() if each.requires_grad))

    def whole(self, state: Tensors) -> Tensors:
        """All workers' state, on rank 0, so that a checkpoint resumes on any number. All ranks must call this."""
        parts = self._group.gather(safetensors.torch.save(host_copy(state)) if self._group.rank else b"")
        return state | {key: tensor for part in parts for key, tensor in safetensors.torch.load(part).items()}
