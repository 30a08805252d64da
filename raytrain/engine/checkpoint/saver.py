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
        self._saved_at = time.monotonic()
        self._pause = 0.0
        """How long the last save held up the step."""

    def after_step(self, epoch_before: int) -> None:
        progress = self._progress
        epochs = self._settings.every_epochs
        by_epoch = epochs is not None and progress.epoch // epochs > epoch_before // epochs
        self._scheduled |= by_epoch or progress.at_multiple(self._settings.every_steps)
        self.unsaved = True

    def votes(self) -> tuple[bool, bool, bool]:
        """Returns this rank's answers to what `go_on` takes."""
        backlog = self._backlog
        is_full = not backlog.is_empty and not backlog.has_room(self._progress.needed_steps())
        return self._is_overdue(), backlog.is_writing, is_full

    def go_on(self, is_overdue: bool, is_writing: bool, is_full: bool) -> bool:
        """Starts the next write if it can, and returns whether a save is due. It takes the ranks' joined votes.

        A routine save is put off while there is no memory for it to wait in.
        """
        if not is_writing:
            self._backlog.start_next()
        return self._is_permanent() or (not is_full and (self._scheduled or is_overdue))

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

    def save_to_stop(self) -> None:
        """Saves ahead of the routine saves that are waiting, since a node may be about to go."""
        if self.unsaved:
            self._backlog.drop_replaced(self._progress.needed_steps())
        self.save(is_last=True)

    def wait(self) -> None:
        """Waits until every save is written. All ranks must call it."""
        self._backlog.drain()

    def raise_failure(self) -> None:
        if self._writer and not self._writer.is_saving:
            self._writer.wait()

    def _store(self, is_last: bool) -> None:
        """Takes a snapshot, and leaves the rest to the writer's thread."""
        progress = self._progress
        needs = progress.needed_steps()
        self._backlog.make_room(needs)
        start = time.perf_counter()
        serialize, size = self._state.snapshot(is_last, reuses_memory=self._backlog.is_empty)
        self._backlog.add(Save(progress.step, serialize, size, self._is_permanent(), needs))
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
