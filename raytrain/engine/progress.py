"""The part of the training state that is not tensors: a checkpoint's state.json."""

import math
from typing import Any, Literal

from raytrain.config.settings import Config, EvalSettings
from raytrain.data.batches.base import Position
from raytrain.storage.records import Record

STATE_FILE = "state.json"
CONFIG_FILE = "config.json"
ARCHITECTURE_FILE = "architecture.json"


class Best(Record):
    folder: str
    step: int
    metric: str
    mode: Literal["min", "max"]
    value: float

    def beats(self, other: "Best | None") -> bool:
        if not math.isfinite(self.value):
            return False
        return other is None or (self.value < other.value if self.mode == "min" else self.value > other.value)


class Progress(Record):
    step: int = 0
    epoch: int = 0
    batch: int = 0
    batches_per_epoch: int
    evaluation: Literal["none", "owed", "done"] = "none"
    """Of the weights at this step."""
    best: Best | None = None
    closing_best: Best | None = None
    """Set when the unscheduled validation at the end of a run beat `best`. The next step forgets it."""
    earlier_bests: list[str] = []
    """The folders that were best under other settings of the evaluation."""
    since_best: int = 0
    """Scheduled validations."""
    updates: dict[str, int] = {}
    skipped: int = 0
    skipped_in_a_row: dict[str, int] = {}
    schedules: dict[str, dict[str, Any]] = {}
    averages: dict[str, dict[str, Any]] = {}
    loss_scales: dict[str, tuple[float, int]] = {}
    """For fp16: the scale, and the updates since it changed."""
    optimizer_layouts: dict[str, str] = {}
    carry_layouts: dict[str, str] = {}
    metrics: dict[str, float] = {}
    """The latest value of each."""

    @property
    def position(self) -> Position:
        return Position(self.epoch, self.batch)

    @property
    def epochs_done(self) -> float:
        return self.epoch + self.batch / self.batches_per_epoch

    def at_multiple(self, steps: int | None) -> bool:
        return steps is not None and self.step % steps == 0

    def retire_best(self) -> None:
        """Starts the search for the best again. The checkpoint that was best stays."""
        if best := self.closing_best or self.best:
            self.earlier_bests = [*self.earlier_bests, best.folder]
        self.best = None
        self.closing_best = None
        self.since_best = 0

    def has_stalled(self, settings: EvalSettings) -> bool:
        return settings.patience is not None and self.since_best >= settings.patience

    def fit_epoch(self, batches: int) -> None:
        """Keeps the same share of the epoch done, if a changed task cuts the data differently."""
        self.batch, self.batches_per_epoch = self.batch * batches // self.batches_per_epoch, batches

    def last_step(self, config: Config, batches_per_step: int) -> int:
        if self.has_stalled(config.eval):
            return self.step
        limits = config.train
        epochs = 1 if limits.epochs is None and limits.steps is None else limits.epochs
        ends = [] if limits.steps is None else [limits.steps]
        if epochs is not None:
            batches_left = (epochs - self.epoch) * self.batches_per_epoch - self.batch
            ends.append(self.step - (-batches_left // batches_per_step))
        return max(self.step, min(ends))
