"""The interface between a task and the engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from PIL.Image import Image
from torch import Tensor, nn

from raytrain.data.batches.base import Batches, Lanes, LaneSizes
from raytrain.data.batches.rows import ShuffledRows, row_lanes
from raytrain.data.prepared.split import Split

Mode = Literal["min", "max"]
Sample = str | Image | Tensor
"""A text, a picture, or images ([count,] channels, height, width) from 0 to 1."""


@dataclass(frozen=True)
class Slice:
    """Some rows of the global batch, on the device."""

    columns: Any
    """Tensors by name, or whatever a Dataset's samples are collated into. Indexing and unpacking reach into it."""
    carry: Any = None
    """What the loss returned for these rows last time. None at the start of an epoch."""
    epoch: float = 0.0
    """Epochs done, with the fraction."""
    step: int = 0
    """Steps done."""

    def __getitem__(self, key: str | int) -> Tensor:
        column: Tensor = self.columns[key]
        return column

    def __iter__(self) -> Iterator[Any]:
        return iter(self.columns.values() if isinstance(self.columns, Mapping) else self.columns)


@dataclass(frozen=True)
class Loss:
    """A slice's loss as a sum. The engine divides by the count of the whole batch."""

    total: Tensor
    count: int | Tensor
    terms: Mapping[str, Tensor | float] = field(default_factory=dict)
    """More sums to report. Scalars are divided by the same count."""
    carry: Any = None
    """Tensors for the same rows of the next batch, in any dicts, lists and tuples. Rows are the first dimension."""
    gather: Mapping[str, Tensor] = field(default_factory=dict)
    """Rows that an evaluation joins over the whole split, in order, for a metric that is not a sum."""

    @classmethod
    def mean(cls, loss: Tensor, count: int | Tensor, **terms: Tensor | float) -> "Loss":
        """From means over `count` rows, as torch's losses give them."""
        return cls(loss * count, count, {name: term * count for name, term in terms.items()})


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
    """A finished evaluation."""

    totals: Mapping[str, Tensor]
    """Each term summed over the split, and all that was gathered. Empty if the run has no such split."""
    example: Slice | None
    """The split's first slice."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    split: str = "valid"
    step: int = 0


class Task(ABC):
    """All that training depends on must be in the model's parameters and buffers, or in the carry."""

    unit = "examples"
    """What a loss counts."""
    metrics: Mapping[str, Mode] = {"loss": "min"}
    """What may decide the best checkpoint, and which way is better. The first is the default."""
    inputs: Sequence[str | int] | None = None
    """The columns that `predict` needs. Unset: the first."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    @abstractmethod
    def loss(self, rows: Slice) -> Loss: ...

    def phases(self) -> list[Phase]:
        return [Phase("main", self.model, self.loss)]

    def evaluate(self, rows: Slice) -> Loss:
        """Called in evaluation mode, without gradients."""
        return self.loss(rows)

    def predict(self, rows: Slice) -> Tensor | Mapping[str, Tensor]:
        """What an exported MLflow model answers. `rows` holds only the `inputs`."""
        outputs: Tensor = self.model(*rows)
        return outputs

    def summarize(self, means: dict[str, float], totals: Mapping[str, Tensor]) -> dict[str, float]:
        """The metrics to report, given the mean of the loss and of each scalar term, and the totals."""
        return means

    def scalars(self) -> Mapping[str, Tensor | float]:
        """Figures that are not means over rows, such as a learnt temperature. They join each training record."""
        return {}

    def samples(self, review: Review) -> dict[str, Sample]:
        """Texts and pictures to keep after an evaluation, by name."""
        return {}

    def after_step(self, step: int) -> None:  # noqa: B027
        """Called on every worker, without gradients, once `step` steps are done."""

    def after_evaluation(self, review: Review) -> None:  # noqa: B027
        """Called on one worker. What it changes in the model after a scheduled validation reaches all, and is saved."""

    def flops(self) -> float | None:
        """The arithmetic of training on one unit. With it, a run on known GPUs reports its utilisation."""
        return None

    def batches(self, split: Split, batch_size: int, seed: int) -> Batches:
        return ShuffledRows(split, batch_size, seed)

    def lanes(self, split: Split, sizes: LaneSizes) -> Lanes:
        return row_lanes(split, sizes)
