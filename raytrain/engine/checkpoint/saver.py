"""Decides when the training state is saved, and starts each save."""

import time

from raytrain.engine.checkpoint.backlog import Backlog, Save
from raytrain.engine.checkpoint.pacing import Pacer
from raytrain.engine.checkpoint.state import TrainingState
from raytrain.engine.step.nonfinite import SkipCounter
from raytrain.runs.saving import PartWriter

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
        self._backlog = Backlog(writer, state.group, self._settings.keep)
        trained = {parameter for updater in state.updaters for parameter in updater.optimizer.parameters.values()}
        self._pacer = Pacer(sum(parameter.nbytes for parameter in trained))
        self._scheduled = False
        """Whether a save has come due by step or by epoch, and has not been made yet."""
        self._is_required = False
        """Whether this very step must be saved."""
        self._saved_at = time.monotonic()
        self._pause = 0.0
        """How long the last save held up the step."""

    def after_step(self, epoch_before: int) -> None:
        progress = self._progress
        epochs = self._settings.every_epochs
        by_epoch = epochs is not None and progress.epoch // epochs > epoch_before // epochs
        self._scheduled |= by_epoch or progress.at_multiple(self._settings.every_steps)
        self._is_required |= self._is_permanent()
        self.unsaved = True

    def votes(self) -> tuple[bool, bool]:
        """Returns this rank's answers to what `is_due` takes."""
        return self._is_overdue(), not self._backlog.has_room(self._progress.needed_steps())

    def is_due(self, is_overdue: bool, is_full: bool) -> bool:
        """Takes the ranks' joined votes. A routine save is put off while there is no memory for it to wait in."""
        if is_overdue:
            self._skips.flush()
        # While the gradients are not finite the weights may be ruined, and must not push out the sound checkpoints.
        by_clock = is_overdue and not any(self._progress.skipped_in_a_row.values())
        return self._is_required or (not is_full and (self._scheduled or by_clock))

    def save(self, is_last: bool = False) -> None:
        """Saves the state, unless it is saved already. All ranks must call it. `is_last` is for an end or a stop."""
        if not self.unsaved:
            return
        self._skips.flush()
        self._state.group.tracker.begin("saving")
        self._store(is_last)
        self.unsaved = False
        self._scheduled = False
        self._is_required = False
        self._saved_at = time.monotonic()

    def require(self) -> None:
        """Makes a save due now, whatever the settings say."""
        self.unsaved = True
        self._is_required = True

    def save_to_stop(self) -> None:
        """Saves ahead of the routine saves that are waiting, since a node may be about to go."""
        if self.unsaved:
            self._backlog.drop_replaced(self._progress.needed_steps())
        self.save(is_last=True)

    def wait(self) -> None:
        """Waits until every save is written. Rank 0 waits for the others' parts, so they must call it too."""
        if self._writer:
            with self._state.group.tracker.doing("storing"):
                self._writer.wait()

    def raise_failure(self) -> None:
        if self._writer:
            self._writer.raise_failure()

    def _store(self, is_last: bool) -> None:
        """Takes a snapshot, and leaves the rest to the writer's thread."""
        progress = self._progress
        needs = progress.needed_steps()
        self._backlog.make_room(needs)
        start = time.perf_counter()
        if not self._backlog.is_empty:
            self._state.release_snapshot()
        serialize, size = self._state.snapshot(is_last)
        self._backlog.add(Save(progress.step, size, self._is_permanent(), needs), serialize)
        self._pause = time.perf_counter() - start

    def _is_overdue(self) -> bool:
        """Returns whether `checkpoint.every_seconds` have passed since the last save."""
        seconds = self._settings.every_seconds
        if self._writer is None or seconds is None or self._state.group.rank > 0:
            return False
        if seconds == "auto":
            if cost := self._writer.pop_cost():
                self._pacer.observe(self._pause, cost)
            seconds = self._pacer.seconds
        age = time.monotonic() - self._saved_at
        # On a slow store, a save that is made once the last is written is fresher than one that has waited for that.
        return age > seconds and (self._backlog.is_empty or age < _QUICK_SAVE_SECONDS)

    def _is_permanent(self) -> bool:
        return self._progress.at_multiple(self._settings.keep_every_steps)
