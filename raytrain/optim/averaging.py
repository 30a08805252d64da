"""Averages of a phase's weights, and of the running statistics that go with them."""

import math
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from raytrain.config.optimizers import AverageSettings, MovingAverageSettings, TriggeredAverageSettings

Settings = TypeVar("Settings", bound=AverageSettings)

_LARGEST_SCORE = 1e300  # JSON has no infinity.


class Average(Generic[Settings]):
    """Keeps the running mean of one module of the model. A subclass says when the averaging begins."""

    def __init__(self, settings: Settings, model: nn.Module, module: nn.Module) -> None:
        self.settings = settings
        self._model = model
        own = {id(tensor) for tensor in _named_tensors(module).values()}
        stored = model.state_dict()
        self._names = [
            name
            for name, tensor in _named_tensors(model).items()
            if id(tensor) in own and tensor.is_floating_point() and name in stored
        ]
        self.weights: dict[str, Tensor] = {}
        """The averages, by the model's names. It is empty until averaging has begun."""
        self._history: dict[str, Any] = {"count": 0}

    def has_begun(self, step: int) -> bool:
        raise NotImplementedError

    def newest_share(self, count: int) -> float:
        """Returns the share that the newest of `count` sets of weights has in the average."""
        return 1 / count

    def observe(self, score: float) -> bool:
        """Takes the score of a scheduled validation, where lower is better. Returns whether it starts the averaging."""
        return False

    def forget_scores(self) -> None:
        self._history.pop("scores", None)

    @torch.no_grad()
    def update(self, step: int) -> None:
        if not self.has_begun(step):
            return
        tensors = _named_tensors(self._model)
        current = [tensors[name] for name in self._names]
        self._history["count"] += 1
        if self.weights:
            torch._foreach_lerp_(list(self.weights.values()), current, self.newest_share(self._history["count"]))
        else:
            self.weights = {name: tensors[name].clone() for name in self._names}

    def state_dict(self) -> dict[str, Any]:
        """Lists a tied tensor under each of its names, as the model's own state dict does."""
        state: dict[str, Any] = {"values": dict(self._history)}
        if self.weights:
            stored = self._model.state_dict(keep_vars=True)
            by_id = {id(stored[name]): average for name, average in self.weights.items()}
            state["tensors"] = {name: by_id[id(tensor)] for name, tensor in stored.items() if id(tensor) in by_id}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "values" not in state:  # Only other phases were averaged.
            return
        self._history = dict(state["values"])
        saved = state.get("tensors", {})
        if all(name in saved for name in self._names):
            tensors = _named_tensors(self._model)
            self.weights = {name: saved[name].to(tensors[name].device, copy=True) for name in self._names}


class MovingAverage(Average[MovingAverageSettings]):
    """An exponential moving average, which is the plain mean while it has seen few updates."""

    def has_begun(self, step: int) -> bool:
        return step >= self.settings.start_step

    def newest_share(self, count: int) -> float:
        return max(1 / count, 1 - self.settings.decay)


class TriggeredAverage(Average[TriggeredAverageSettings]):
    """The mean of all weights since validation stopped improving, as in NT-ASGD (Merity et al., 2018)."""

    def has_begun(self, step: int) -> bool:
        return bool(self._history.get("triggered"))

    def observe(self, score: float) -> bool:
        if self._history.get("triggered") or math.isnan(score):
            return False
        scores = self._history.get("scores", [])
        triggered = score > min(scores[: -self.settings.window], default=math.inf)
        finite_score = min(max(score, -_LARGEST_SCORE), _LARGEST_SCORE)
        self._history.update(scores=[*scores, finite_score], triggered=triggered)
        return triggered


def _named_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict((*module.named_parameters(), *module.named_buffers()))
