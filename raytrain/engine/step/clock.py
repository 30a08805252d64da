"""The epoch and the step that a slice carries."""

from typing import Any

import torch

from raytrain.tasks.task import Task


class Clock:
    """Gives a capturable task both as tensors that stay in place, with graphs on or off. Others get numbers."""

    def __init__(self, task: Task, device: torch.device) -> None:
        self._tensors = None
        if task.capturable:
            self._tensors = tuple(torch.zeros((), dtype=kind, device=device) for kind in (torch.float64, torch.int64))

    def at(self, epoch: float = 0.0, step: int = 0) -> tuple[Any, Any]:
        if self._tensors is None:
            return epoch, step
        return self._tensors[0].fill_(epoch), self._tensors[1].fill_(step)
