"""Decides when the training state is saved, and starts each save."""

import time

from raytrain.engine.checkpoint.state import TrainingState
from raytrain.engine.step.nonfinite import SkipCounter
from raytrain.runs.saving import PartWriter
from raytrain.storage.retries import RETRY_POLICY

_QUICK_SAVE_SECONDS = 0.5


class Saver:
    """Follows the `checkpoint` settings. Every rank has one. For a whole model, only rank 0's has a writer."""

    def __init__(self, state: TrainingState, writer: PartWriter | None, skips: SkipCounter) -> None:
        self.unsaved = False
        """Whether the state has changed since the last save."""
        self._state = state
        self._writer = writer
        self._skips = skips
        self._settings = state.config.checkpoint
        self._progress = state.progress
        self._scheduled = False
        """Whether a save has come due by step or by epoch, and has not been made yet."""
        self._saved_at = time.monotonic()

    def after_step(self, epoch_before: int) -> None:
        progress = self._progress
        epochs = self._settings.every_epochs
        by_epoch = epochs is not None and progress.epoch // epochs > epoch_before // epochs
        by_step = progress.at_multiple(self._settings.every_steps) or self._is_permanent()
        self._scheduled |= by_epoch or by_step
        self.unsaved = True

    def is_overdue(self) -> bool:
        """Returns whether `checkpoint.every_seconds` have passed since the last save."""
        seconds = self._settings.every_seconds
        if self._writer is None or seconds is None or self._state.group.rank > 0:
            return False
        age = time.monotonic() - self._saved_at
        # The step would otherwise wait for the last save, on a store that is slow or has fallen silent.
        return age > seconds and not (self._writer.is_saving and age > _QUICK_SAVE_SECONDS)

    def is_blocked(self) -> bool:
        """Returns whether the last save is waiting out an outage. A routine save is then put off."""
        return self._writer is not None and self._writer.is_saving and RETRY_POLICY.is_waiting

    def is_due(self, overdue: bool, blocked: bool) -> bool:
        """Gives the same answer on all ranks, from their joined answers to the two questions above."""
        if blocked:
            return self._scheduled and self._is_permanent()
        return self._scheduled or overdue

    def save(self, is_last: bool = False) -> None:
        """Saves the state, unless it is saved already. All ranks must call it. `is_last` is for an end or a stop."""
        if not self.unsaved:
            return
        self._skips.flush()
        self._state.group.tracker.begin("saving")
        self._store(is_last)
        self.unsaved = False
        self._scheduled = False
        self._saved_at = time.monotonic()

    def wait(self) -> None:
        """Waits for the last save. Rank 0 waits for the others' parts, so they must call it too."""
        if self._writer:
            with self._state.group.tracker.doing("storing"):
                self._writer.wait()

    def raise_failure(self) -> None:
        if self._writer and not self._writer.is_saving:
            self._writer.wait()

    def _store(self, is_last: bool) -> None:
        """Takes a snapshot, and leaves the rest to the writer's thread."""
        self.wait()  # The last save must be out of the memory that this one fills.
        serialize = self._state.snapshot(is_last)
        if self._writer:
            self._writer.save(serialize)

    def _is_permanent(self) -> bool:
        return self._progress.at_multiple(self._settings.keep_every_steps)
