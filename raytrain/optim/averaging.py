"""Averages of a phase's weights, and of the running statistics that go with them."""

from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from raytrain.config.optimizers import AverageSettings, MovingAverageSettings, TriggeredAverageSettings

Settings = TypeVar("Settings", bound=AverageSettings)


class Average(Generic[Settings]):
    def __init__(self, settings: Settings, model: nn.Module, part: nn.Module) -> None:
        self.settings, self._model = settings, model
        own = {id(each) for each in (*part.parameters(), *part.buffers())}
        named = (*model.named_parameters(), *model.named_buffers())
        stored = model.state_dict().keys()
        self.names = [name for name, each in named if id(each) in own and each.is_floating_point() and name in stored]
        self.tensors: dict[str, Tensor] = {}
        """Empty until averaging has begun."""
        self.state: dict[str, Any] = {"count": 0}

    def has_begun(self, step: int) -> bool:
        raise NotImplementedError

    def share(self, count: int) -> float:
        """Of the newest of `count` weights."""
        return 1 / count

    def observe(self, score: float) -> str | None:
        """Called after each scheduled validation; lower is better. Returns news for the user."""
        return None

    def forget_scores(self) -> None:
        self.state = {key: value for key, value in self.state.items() if key != "scores"}

    @torch.no_grad()
    def update(self, step: int) -> None:
        if not self.has_begun(step):
            return
        named = dict((*self._model.named_parameters(), *self._model.named_buffers()))
        current = [named[name].detach() for name in self.names]
        self.state = {**self.state, "count": self.state["count"] + 1}
        if self.tensors:
            torch._foreach_lerp_([self.tensors[name] for name in self.names], current, self.share(self.state["count"]))
        else:
            self.tensors = {name: each.clone() for name, each in zip(self.names, current, strict=True)}


class MovingAverage(Average[MovingAverageSettings]):
    def has_begun(self, step: int) -> bool:
        return step >= self.settings.start_step

    def share(self, count: int) -> float:
        return max(1 / count, 1 - self.settings.decay)


class TriggeredAverage(Average[TriggeredAverageSettings]):
    def has_begun(self, step: int) -> bool:
        return bool(self.state.get("triggered"))

    def observe(self, score: float) -> str | None:
        if self.state.get("triggered") or score != score:
            return None
        scores = self.state.get("scores", [])
        earlier = scores[: -self.settings.window]
        triggered = bool(earlier) and score > min(earlier)
        self.state = {**self.state, "scores": [*scores, min(max(score, -1e300), 1e300)], "triggered": triggered}
        return "Validation has stopped improving, so the weights are averaged from here on." if triggered else None
