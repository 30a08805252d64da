"""Averages of a phase's weights, and of the running statistics that go with them."""

import math
from collections.abc import Container
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from raytrain.config.optimizers import AverageSettings, MovingAverageSettings, TriggeredAverageSettings
from raytrain.nested import from_tensors, to_tensors

Settings = TypeVar("Settings", bound=AverageSettings)

_LARGEST_SCORE = 1e300  # JSON has no infinity.


class Average(Generic[Settings]):
    """Keeps the running mean of one module of the model, in fp32 or wider. A subclass says when the averaging begins.

    It covers the dense floating and complex tensors of the state dict. One that changes its shape starts again.
    """

    def __init__(self, settings: Settings, model: nn.Module, module: nn.Module, left_out: Container[str] = ()) -> None:
        self.settings = settings
        self._model = model
        self._places = {name: place for name, place in _places(model, module).items() if name not in left_out}
        self._averages: dict[str, Tensor] = {}
        self._finite: set[str] = set()
        """The names of the tensors that hold no infinity and no NaN."""
        self._history: dict[str, Any] = {"count": 0}

    @property
    def weights(self) -> dict[str, Tensor]:
        """The averages that fit the model as it is now, by its names. There are none until averaging has begun."""
        stored = self._model.state_dict() if self._averages else {}
        return {
            name: average
            for name, average in self._averages.items()
            if _has_mean(stored.get(name)) and stored[name].shape == average.shape
        }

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
        self._history["count"] += 1
        share = self.newest_share(self._history["count"])
        averages = []
        newest = []
        for name, (layer, key) in self._places.items():
            tensor: Any = getattr(layer, key, None)
            average = self._averages.get(name)
            if not _has_mean(tensor):
                self._averages.pop(name, None)
            elif average is None or average.shape != tensor.shape:
                self._begin(name, tensor)
            elif name in self._finite and average.dtype is tensor.dtype:
                averages.append(average)
                newest.append(tensor)
            else:
                widened = torch.empty_like(average).copy_(tensor)
                average.lerp_(widened, share)
                if name not in self._finite:  # The mean of two infinities comes out as NaN, and would stay so.
                    torch.where(average.isfinite(), average, widened, out=average)
        if averages:
            torch._foreach_lerp_(averages, newest, share)

    def state_dict(self) -> dict[str, Any]:
        """Lists a tied tensor under each of its names, as the model's own state dict does."""
        state: dict[str, Any] = {"values": dict(self._history)}
        if weights := self.weights:
            stored = self._model.state_dict(keep_vars=True)
            by_id = {id(stored[name]): average for name, average in weights.items()}
            aliases = {name: by_id[id(tensor)] for name, tensor in stored.items() if id(tensor) in by_id}
            state["tensors"] = to_tensors(aliases | weights)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The model must have been loaded first."""
        if "values" not in state:  # Only other phases were averaged.
            return
        self._history = dict(state["values"])
        self._averages = {}
        saved = from_tensors(state.get("tensors", {})) if self._history["count"] else {}
        for name, (layer, key) in self._places.items():
            tensor: Any = getattr(layer, key, None)
            if name in saved and _has_mean(tensor) and saved[name].shape == tensor.shape:
                self._begin(name, saved[name])

    @torch.no_grad()
    def _begin(self, name: str, values: Tensor) -> None:
        """Starts a tensor's average at these values. It takes the tensor's layout, on which the rounding depends."""
        layer, key = self._places[name]
        tensor = getattr(layer, key)
        dtype = torch.float32 if tensor.itemsize < 4 else tensor.dtype
        self._averages[name] = torch.empty_like(tensor, dtype=dtype).copy_(values)
        # Any other buffer, such as a mask or a running minimum, may come to hold an infinity at any step.
        is_learned = isinstance(tensor, nn.Parameter) or getattr(layer, "track_running_stats", False)
        if is_learned and self._averages[name].isfinite().all():
            self._finite.add(name)
        else:
            self._finite.discard(name)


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


def _places(model: nn.Module, module: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Finds the layer and the attribute of each tensor that `module` has in the model, since a buffer may be replaced.

    A tied tensor is found once. A buffer that is None is found too, as it may be set later.
    """
    own = set(map(id, (*module.modules(), *module.parameters(), *module.buffers())))
    stored = model.state_dict().keys()
    places = {}
    for prefix, layer in model.named_modules():
        for key, tensor in (*layer._parameters.items(), *layer._buffers.items()):
            name = f"{prefix}.{key}" if prefix else key
            if tensor is None:
                if id(layer) in own and key in layer._buffers and key not in layer._non_persistent_buffers_set:
                    places[name] = layer, key
            elif id(tensor) in own and name in stored:
                own.remove(id(tensor))
                places[name] = layer, key
    return places


def _has_mean(value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    return value.layout is torch.strided and (value.is_floating_point() or value.is_complex())
