"""When the training state is saved."""

import time

from raytrain.engine.checkpoint.state import TrainingState
from raytrain.engine.step.nonfinite import Skips
from raytrain.runs.recorder import Recorder
from raytrain.storage.retries import RETRY_POLICY

_QUICK_SAVE_SECONDS = 0.5


class Saver:
    def __init__(self, state: TrainingState, recorder: Recorder | None, skips: Skips) -> None:
        self._state, self._recorder, self._skips = state, recorder, skips
        self._settings, self._progress = state.config.checkpoint, state.progress
        self.unsaved = self._scheduled = False
        self._saved_at = time.monotonic()

    def after_step(self, epoch_before: int) -> None:
        settings, progress = self._settings, self._progress
        epochs = settings.every_epochs
        by_epoch = epochs is not None and progress.epoch // epochs > epoch_before // epochs
        by_step = progress.at_multiple(settings.every_steps) or progress.at_multiple(settings.keep_every_steps)
        self.unsaved, self._scheduled = True, self._scheduled or by_epoch or by_step

    def is_overdue(self) -> bool:
        seconds = self._settings.every_seconds
        if self._recorder is None or seconds is None:
            return False
        age = time.monotonic() - self._saved_at
        # The step would otherwise wait for the last save, on a store that is slow or has fallen silent.
        return age > seconds and not (self._recorder.is_saving and age > _QUICK_SAVE_SECONDS)

    def is_blocked(self) -> bool:
        """While storage is down a routine save is put off, so that training goes on."""
        return self._recorder is not None and self._recorder.is_saving and RETRY_POLICY.is_waiting

    def is_due(self, overdue: bool, blocked: bool) -> bool:
        """The arguments are rank 0's answers to the two questions above."""
        is_kept = self._scheduled and self._progress.at_multiple(self._settings.keep_every_steps)
        return is_kept or ((overdue or self._scheduled) and not blocked)

    def save(self) -> None:
        """All ranks must call this."""
        if not self.unsaved:
            return
        self._skips.count()
        self._state.group.tracker.begin("saving")
        self._store()
        self.unsaved, self._scheduled, self._saved_at = False, False, time.monotonic()

    def _store(self) -> None:
        if self._recorder:
            with self._state.group.tracker.doing("storing"):
                self._recorder.wait()  # The last save must be out of the memory that this one fills.
        serialize = self._state.snapshot()
        if self._recorder:
            self._recorder.save(serialize)
