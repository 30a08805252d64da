"""How far a run has come: the record in a checkpoint's state.json. Importing it does not import torch."""

import json
import math
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import ConfigDict, Field

from raytrain.config.settings import Config, EvalSettings
from raytrain.data.batches.base import Position
from raytrain.runs.checkpoints import CheckpointName, Rollback
from raytrain.storage.records import Record

STATE_FILE = "state.json"
CONFIG_FILE = "config.json"
ARCHITECTURE_FILE = "architecture.json"

PART_FIELDS = {
    "schedule": "schedules",
    "average": "averages",
    "loss_scale": "loss_scales",
    "optimizer": "optimizer_layouts",
    "carry": "carry_layouts",
}
"""The fields of state.json that hold the values of other parts of the state. Any further part's is named after it."""


class Best(Record):
    """Names a checkpoint, with the validation score that makes it the best."""

    folder: str
    step: int
    metric: str
    mode: Literal["min", "max"]
    value: float

    def beats(self, other: "Best | None") -> bool:
        if not math.isfinite(self.value):
            return False
        if other is None:
            return True
        return self.value < other.value if self.mode == "min" else self.value > other.value


class LossHistory(Record):
    """Holds a phase's mean loss over each of some windows of steps."""

    first: float | None = None
    recent: list[float] = []
    """The latest that had not blown up."""
    high_in_a_row: int = 0


class Health(Record):
    """Holds what `train.rollbacks` knows of a run."""

    losses: dict[str, LossHistory] = {}
    anchors: list[CheckpointName] = []
    """The checkpoint that a rollback would go to, and then those that may yet prove sound."""
    anchor_is_due: bool = False
    cause: str | None = None
    """Why the run counts as diverged, once it does."""


class Progress(Record):
    """Holds the run's position in the data, its best scores and its counts of updates.

    As state.json it also holds the values of the other parts of the state, which a save fills in.
    """

    model_config = ConfigDict(extra="allow")

    step: int = 0
    epoch: int = 0
    batch: int = 0
    """Batches done in this epoch."""
    batches_per_epoch: int
    evaluation: Literal["none", "owed", "done"] = "none"
    """Whether the weights at this step need no validation, still need one, or have had it."""
    best: Best | None = None
    """The best of the scheduled validations."""
    closing_best: Best | None = None
    """Set when the unscheduled validation at the end of a run beat `best`. The next step forgets it."""
    earlier_bests: list[str] = []
    """The folders that were best under other settings of the evaluation."""
    since_best: int = 0
    """Scheduled validations since the best."""
    callbacks: dict[str, str] = {}
    """Each callback's state, as JSON."""
    finished_by: str | None = None
    """The callback that has ended the run. That holds for as long as the config names it."""
    updates: dict[str, int] = {}
    """The updates that each phase has applied."""
    skipped: int = 0
    skipped_spikes: int = 0
    """How many of the skipped updates were spikes."""
    skipped_in_a_row: dict[str, int] = {}
    """The gradients in a row that were not finite."""
    health: Health = Field(default_factory=Health)
    rollbacks: list[Rollback] = []
    schedules: dict[str, dict[str, Any]] = {}
    averages: dict[str, dict[str, Any]] = {}
    loss_scales: dict[str, tuple[float, int]] = {}
    optimizer_layouts: dict[str, str] = {}
    carry_layouts: dict[str, str] = {}
    metrics: dict[str, float] = {}
    """The latest value of each metric."""

    @property
    def position(self) -> Position:
        return Position(self.epoch, self.batch)

    @property
    def epochs_done(self) -> float:
        return self.epoch + self.batch / self.batches_per_epoch

    @property
    def overall_best(self) -> Best | None:
        return self.closing_best or self.best

    def needed_steps(self) -> set[int]:
        """Returns the steps of the checkpoints that a run needs in order to go on from here."""
        return {each.step for each in (self.best, self.closing_best, *self.health.anchors) if each}

    def at_multiple(self, steps: int | None) -> bool:
        return steps is not None and self.step % steps == 0

    def retire_best(self) -> None:
        """Starts the search for the best again. The checkpoint that was best is never pruned."""
        if self.overall_best:
            self.earlier_bests.append(self.overall_best.folder)
        self.best = None
        self.closing_best = None
        self.since_best = 0

    def has_stalled(self, settings: EvalSettings) -> bool:
        return settings.patience is not None and self.since_best >= settings.patience

    def fit_epoch(self, batches: int) -> None:
        """Sets the length of an epoch, and keeps the same share of it done. A changed task may cut the data anew."""
        self.batch = self.batch * batches // self.batches_per_epoch
        self.batches_per_epoch = batches

    def last_step(self, config: Config, batches_per_step: int) -> int:
        """Returns the step at which the run ends: at the first of its limits, or now if it has been ended early."""
        if self.has_stalled(config.eval) or self.finished_by in config.train.callbacks:
            return self.step
        epochs = config.train.epochs
        ends = []
        if config.train.steps is not None:
            ends.append(config.train.steps)
        elif epochs is None:
            epochs = 1
        if epochs is not None:
            batches_left = (epochs - self.epoch) * self.batches_per_epoch - self.batch
            ends.append(self.step + math.ceil(batches_left / batches_per_step))
        return max(self.step, min(ends))

    def state_dict(self) -> dict[str, Any]:
        return {"values": self.model_dump()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes over the saved progress, but not the length of its epochs, nor the other parts' values."""
        saved = self.model_validate(state["values"])
        saved.fit_epoch(self.batches_per_epoch)
        for field in Progress.model_fields.keys() - PART_FIELDS.values():
            setattr(self, field, getattr(saved, field))


def architecture_in(files: Mapping[str, bytes]) -> dict[str, Any] | None:
    """Returns what rebuilds a published model without its source, if the checkpoint holds that."""
    return dict(json.loads(files[ARCHITECTURE_FILE])) if ARCHITECTURE_FILE in files else None
