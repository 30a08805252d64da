"""The interface between a task and the engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from PIL.Image import Image
from torch import Tensor, nn

from raytrain.data.batches import Batches, Lanes, LaneSizes
from raytrain.data.dataset import Split
from raytrain.data.row_batches import ShuffledRows, row_lanes

Mode = Literal["min", "max"]
Sample = str | Image


@dataclass(frozen=True)
class Slice:
    """Some rows of the global batch, on the device."""

    columns: dict[str, Tensor]
    carry: dict[str, Tensor] | None = None
    """What the loss returned for these rows last time. None at the start of an epoch."""
    epoch: float = 0.0
    """Epochs done, with the fraction."""

    def __getitem__(self, name: str) -> Tensor:
        return self.columns[name]


@dataclass(frozen=True)
class Loss:
    """A slice's loss as a sum. The engine divides by the count of the whole batch."""

    total: Tensor
    count: int | Tensor
    terms: Mapping[str, Tensor] = field(default_factory=dict)
    """More sums to report. Scalars are divided by the same count."""
    carry: Mapping[str, Tensor] | None = None
    """State for the same rows of the next batch. Rows are the first dimension."""


@dataclass(frozen=True)
class Phase:
    """One kind of update. Each repeat takes the next batch; the phases of a step share those batches."""

    name: str
    module: nn.Module
    """The part of the model whose parameters it updates."""
    loss: Callable[[Slice], Loss]
    repeats: int = 1


@dataclass(frozen=True)
class Review:
    """A finished evaluation, for a task to illustrate."""

    totals: Mapping[str, Tensor]
    """Each term, summed over the split. Empty if the run has no such split."""
    example: Slice | None
    """The split's first slice."""


class Task(ABC):
    unit = "examples"
    """What a loss counts."""
    metrics: Mapping[str, Mode] = {"loss": "min"}
    """What may decide the best checkpoint, and which way is better. The first is the default."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    @abstractmethod
    def loss(self, rows: Slice) -> Loss: ...

    def phases(self) -> list[Phase]:
        return [Phase("main", self.model, self.loss)]

    def evaluate(self, rows: Slice) -> Loss:
        """Called in evaluation mode, without gradients."""
        return self.loss(rows)

    def summarize(self, means: dict[str, float], totals: Mapping[str, Tensor]) -> dict[str, float]:
        """The metrics to report, given the mean of the loss and of each scalar term, and the sum of every term."""
        return means

    def samples(self, review: Review) -> dict[str, Sample]:
        """Texts and pictures to keep after an evaluation, by name."""
        return {}

    def batches(self, split: Split, batch_size: int, seed: int) -> Batches:
        return ShuffledRows(split, batch_size, seed)

    def lanes(self, split: Split, sizes: LaneSizes) -> Lanes:
        return row_lanes(split, sizes)
