"""The interface between a task and the engine."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from PIL.Image import Image
from torch import Tensor, nn

from raytrain.data.batches.base import Batches, Lanes, LaneSizes
from raytrain.data.batches.ragged import Collation
from raytrain.data.batches.rows import ShuffledRows, row_lanes
from raytrain.data.prepared.split import Split
from raytrain.tasks.signature import Signature

Mode = Literal["min", "max"]
"""Whether lower or higher values of a metric are better."""
Sample = str | Image | Tensor
"""A text, a PIL image, or a tensor of images ([count,] channels, height, width) from 0 to 1."""


@dataclass(frozen=True)
class Slice:
    """A micro-batch: some rows of the global batch, already on the device.

    It stands for the batch that it holds, as in `rows["image"]`, `rows[0]`, `rows.input_ids`, `rows.pop("labels")` and
    `model(**rows)`. Unlike a dict, it unpacks into its values: `images, labels = rows`.
    """

    columns: Any
    """Tensors by name, or whatever a Dataset's samples are collated into."""
    carry: Any = None
    """The `Loss.carry` that these rows returned in the previous batch. It is None at the start of an epoch."""
    epoch: float = 0.0
    """The epochs done so far, with the fraction."""
    step: int = 0
    """The steps done so far."""

    def __getitem__(self, key: str | int) -> Tensor:
        column: Tensor = self.columns[key]
        return column

    def __setitem__(self, key: str | int, column: Any) -> None:
        self.columns[key] = column

    def __delitem__(self, key: str | int) -> None:
        del self.columns[key]

    def __contains__(self, key: object) -> bool:
        return key in self.columns

    def __iter__(self) -> Iterator[Any]:
        return iter(self.columns.values() if isinstance(self.columns, Mapping) else self.columns)

    def __len__(self) -> int:
        """Returns the length of the batch, which for a dict or a tuple is its number of columns."""
        return len(self.columns)

    def __bool__(self) -> bool:
        return True

    def keys(self) -> Any:
        """Lets `**rows` work. torch.compile would not find this method through `__getattr__`."""
        return self.columns.keys()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "columns":  # `copy` asks for these before the slice has any columns.
            raise AttributeError(name)
        if isinstance(self.columns, Mapping) and name in self.columns and not hasattr(type(self.columns), name):
            return self.columns[name]
        return getattr(self.columns, name)


@dataclass(frozen=True)
class Loss:
    """A slice's loss, as a sum and a count.

    The engine adds up both over the global batch and then divides, so slices of unequal size are weighted correctly.
    If you have a mean, use `Loss.mean`.
    """

    total: Tensor
    """The loss summed over the slice."""
    count: int | Tensor
    """How many rows, tokens or other units the sum covers."""
    terms: Mapping[str, Tensor | float] = field(default_factory=dict)
    """More sums. Scalars are divided by the same count and reported; other tensors are added up for `summarize`."""
    carry: Any = None
    """State for the same rows of the next batch, such as an RNN's: tensors (rows, ...) in dicts, lists and tuples."""
    gather: Mapping[str, Tensor] = field(default_factory=dict)
    """Tensors (rows, ...) that an evaluation concatenates over the split, in order, for a metric that is not a sum."""
    is_mean: bool = field(default=False, kw_only=True)
    """Whether it came from a mean. A mean over nothing has no gradient, so with a count of 0 the engine takes none."""

    @classmethod
    def mean(cls, loss: Tensor, count: int | Tensor, **terms: Tensor | float) -> "Loss":
        """Builds a Loss from means over `count` rows, which is what torch's losses return by default.

        `count` is what the mean divided by, such as the labels that are not ignored. It may be 0.
        """
        sums = {name: _sum_of(term, count) for name, term in terms.items()}
        return cls(_sum_of(loss, count), count, sums, is_mean=True)


def _sum_of(mean: Any, count: int | Tensor) -> Any:
    """Multiplies a mean by its count. A mean over nothing is NaN, and its sum is 0."""
    total = mean * count
    if isinstance(count, Tensor):
        return total.where(count != 0, 0)
    if count:
        return total
    return total.nan_to_num(0, 0, 0) if isinstance(total, Tensor) else 0.0


@dataclass(frozen=True)
class Phase:
    """One kind of update within a step, with its own parameters and optimizer, such as a GAN's discriminator."""

    name: str
    """Names its metrics, and its settings under `optimizer.phases`."""
    module: nn.Module
    """The part of the model whose parameters it updates."""
    loss: Callable[[Slice], Loss]
    repeats: int = 1
    """Its updates in each step. Each repeat takes the next batch, and the phases of a step share those batches."""


@dataclass(frozen=True)
class Review:
    """The results of a finished evaluation, which `Task.samples` and `Task.after_evaluation` receive."""

    totals: Mapping[str, Tensor]
    """Each term summed over the split, and all that was gathered. It is empty if the run has no such split."""
    example: Slice | None
    """The split's first slice, if the run has that split."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """What `Task.summarize` returned."""
    split: str = "valid"
    step: int = 0


class Task(ABC):
    """Says how a model is trained and evaluated. Subclass it and write `loss`; the other methods are optional.

    A task never deals with ranks, precision or checkpoints. The modules and parameters that it holds are trained and
    saved with the model, and `state_dict` gives any other state that training depends on. Draw random numbers from the
    global generators of torch, NumPy or Python, which the engine seeds for each slice.
    """

    unit = "examples"
    """What `Loss.count` counts. Throughput is reported in this unit."""
    metrics: Mapping[str, Mode] = {"loss": "min"}
    """The metrics that may choose the best checkpoint, and which way is better. The first is the default."""
    inputs: Sequence[str | int] | None = None
    """The columns that `predict` needs. By default it gets the first.

    The default `predict` gets those that the model's `forward` names, if it names any.
    """
    needs_weights: Sequence[str] = ()
    """The modules of the model that a new run must get whole from `init.source`."""
    capturable = False
    """Whether the losses may be replayed as CUDA graphs, which run their kernels again but not their Python.

    Set it if they depend only on tensors and their shapes, never read a value, and change no tensor in place but a
    buffer. `Slice.epoch` and `Slice.step` are then tensors, on any device.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    @abstractmethod
    def loss(self, rows: Slice) -> Loss:
        """Runs the forward pass on one slice and returns its loss. The engine runs the backward pass."""

    def phases(self) -> list[Phase]:
        """Lists the updates of a step, in order. By default there is one, of the whole model by `loss`."""
        return [Phase("main", self.model, self.loss)]

    def evaluate(self, rows: Slice) -> Loss:
        """Scores one slice of an evaluation. It is called in evaluation mode and without gradients."""
        return self.loss(rows)

    def predict(self, rows: Slice) -> Tensor | Mapping[str, Tensor]:
        """Computes the outputs of `raytrain predict` and of an export. `rows` holds only the columns in `inputs`."""
        is_by_name = isinstance(rows.columns, Mapping) and set(rows.keys()) <= set(Signature(self.model).names)
        outputs: Tensor = self.model(**rows.columns) if is_by_name else self.model(*rows)
        return outputs

    def summarize(self, means: dict[str, float], totals: Mapping[str, Tensor]) -> dict[str, float]:
        """Returns the metrics to report, in training and after an evaluation.

        `means` has the mean of the loss and of each scalar term. `totals` has the sums of the terms and, after an
        evaluation, what was gathered.
        """
        return means

    def scalars(self) -> Mapping[str, Tensor | float]:
        """Returns values to log with the training metrics that are not means over rows, such as a temperature."""
        return {}

    def samples(self, review: Review) -> dict[str, Sample]:
        """Returns texts and images, by name, to keep in the run folder after an evaluation."""
        return {}

    def before_training(self) -> None:  # noqa: B027
        """Runs once for a new run, on the CPU, when the model has `init`'s weights. Copy them to a teacher here."""

    def after_step(self, step: int) -> None:  # noqa: B027
        """Runs on every worker, without gradients, once `step` steps are done. Update a target network here."""

    def after_evaluation(self, review: Review) -> None:  # noqa: B027
        """Runs on one worker after an evaluation.

        What it changes in the model after a scheduled validation is sent to all workers, and is saved.
        """

    def state_dict(self) -> dict[str, Any]:
        """Returns the task's state that is in no module, such as a counter: tensors and numbers, in dicts and lists."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes back what `state_dict` returned. By default, each key names an attribute."""
        vars(self).update(state)

    def flops(self) -> float | None:
        """Returns the FLOPs of training on one `unit`. With them, a run on known GPUs reports its utilisation."""
        return None

    def batches(self, split: Split, batch_size: int, seed: int) -> Batches:
        """Chooses the order of the training batches. By default the rows are shuffled anew in each epoch."""
        return ShuffledRows(split, batch_size, seed)

    def lanes(self, split: Split, sizes: LaneSizes) -> Lanes:
        """Cuts a split for evaluation into lanes: runs of slices that one worker reads in order."""
        return row_lanes(split, sizes)

    def collation(self, padding: Collation) -> Collation:
        """Chooses how rows of many lengths become a slice's tensors. By default they are padded."""
        return padding


@contextlib.contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Switches a model to evaluation mode, and afterwards puts each submodule back in the mode that it was in."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:  # Parents come first.
            if module.training != training:
                module.train(training)  # A module may act on this, for example by dropping a cache.
