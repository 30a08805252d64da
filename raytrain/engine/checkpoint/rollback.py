"""For `train.rollbacks`: tells when a run has diverged, and which checkpoint it then goes back to.

All of it follows from the step and from the saved state. So a run makes the same choices on any number of workers,
wherever it was killed.
"""

import itertools
import math
import statistics
from typing import Any

from raytrain.engine.checkpoint.state import TrainingState
from raytrain.engine.progress import Health, LossHistory, Progress
from raytrain.engine.step.nonfinite import SkipCounter
from raytrain.engine.step.sums import COUNT
from raytrain.errors import TrainingError
from raytrain.runs.checkpoints import CheckpointName, Rollback

WINDOW = 8
"""The steps whose loss is judged together."""
_PATIENCE = 3
_REMEMBERED = 8
_NOISE_FACTOR = 6
_SHARE_OF_LEVEL = 0.5
_SHARE_OF_PROGRESS = 0.1
_RIVALRY_FACTOR = 100  # Phases that play against each other, as a GAN's do, move each other's loss far, and from 0.
_MIN_INTERVAL = 16
_MAX_INTERVAL = 1024
_SAVES_PER_DOUBLING = 16


class Watch:
    """Judges the loss after every few steps, and keeps track of the anchors: the checkpoints to go back to.

    Every rank has one, and all come to the same result.
    """

    def __init__(self, state: TrainingState, skips: SkipCounter, attempt: int) -> None:
        self._state = state
        self._progress = state.progress
        self._settings = state.config.train
        self._skips = skips
        self._attempt = attempt
        if not self._settings.rollbacks:
            self._progress.health = Health()
        elif not self._progress.health.anchors:
            self._progress.health.anchor_is_due = True

    def after_step(self) -> None:
        progress = self._progress
        if not self._settings.rollbacks or not progress.at_multiple(WINDOW):
            return
        self._skips.flush()
        if self._is_sound() and not progress.health.cause:
            self._move_anchors()

    def has_diverged(self, is_finished: bool) -> bool:
        """It answers only at fixed steps, since the host may learn of a gradient that is not finite at any."""
        return self._progress.health.cause is not None and (is_finished or self._progress.at_multiple(WINDOW))

    def require_rollback_left(self) -> None:
        progress = self._progress
        made = len(progress.rollbacks)
        if made >= self._settings.rollbacks:
            raise TrainingError(
                f"Training diverged at step {progress.step}: {progress.health.cause}. It has used up "
                f"train.rollbacks={self._settings.rollbacks}. Run it again with train.rollbacks={made + 1} to go back "
                f"to step {progress.health.anchors[0].step}, and with --allow-change if you also lower optimizer.lr "
                "or set optimizer.clip. If the loss is meant to rise, train on with train.rollbacks=0."
            )

    def claim_anchor(self) -> bool:
        """Returns whether this step must be saved as an anchor, and if so records it as one."""
        health = self._progress.health
        if not health.anchor_is_due:
            return False
        health.anchor_is_due = False
        health.anchors.append(CheckpointName(self._attempt, self._progress.step))
        return True

    def _is_sound(self) -> bool:
        """Judges each phase's last window. One in which every update was skipped shows nothing."""
        health = self._progress.health
        updaters = self._state.updaters
        verdicts = []
        for updater in updaters:
            assert updater.window
            totals = updater.window.totals()
            updater.window.clear()
            if not totals.get(COUNT):
                verdicts.append(False)
                continue
            loss = float(totals["loss"].double() / totals[COUNT])
            history = health.losses.setdefault(updater.phase.name, LossHistory())
            verdicts.append(_admit(history, loss, has_rivals=len(updaters) > 1))
            if history.high_in_a_row >= _PATIENCE and not health.cause:
                subject = f"the loss of {updater.phase.name}" if len(updaters) > 1 else "the loss"
                level = statistics.median(history.recent or [math.nan])
                health.cause = f"{subject} rose from {level:.3g} to {loss:.3g}, and stayed up"
        return all(verdicts)

    def _move_anchors(self) -> None:
        """A newer anchor replaces the first once the run has been sound for a while after it."""
        step = self._progress.step
        health = self._progress.health
        interval = self._settings.rollback_every_steps or default_interval(step)
        while health.anchors[1:] and step - health.anchors[1].step >= max(WINDOW, interval // 2):
            del health.anchors[0]
        health.anchor_is_due |= step // interval > (step - WINDOW) // interval


def default_interval(step: int) -> int:
    """Grows with the step. It ignores the run's length, so that a run that is extended equals an unbroken one."""
    power_of_two = 1 << (step // _SAVES_PER_DOUBLING).bit_length() >> 1
    return min(max(power_of_two, _MIN_INTERVAL), _MAX_INTERVAL)


def pass_over(state: TrainingState, diverged: Progress, streams: dict[str, Any]) -> None:
    """Moves a state that was loaded from the anchor to the step and the batch at which the run had diverged.

    The step never goes back, so a batch stays a function of it, and every curve has one value for each.
    """
    progress = state.progress
    rollback = Rollback(
        step=diverged.step,
        to_step=progress.step,
        passed_over=(progress.position, diverged.position),
        cause=str(diverged.health.cause),
    )
    if progress.best != diverged.best:
        progress.since_best = 0
    for field in ("step", "epoch", "batch", "evaluation", "best", "earlier_bests", "skipped", "skipped_spikes"):
        setattr(progress, field, getattr(diverged, field))
    progress.closing_best = None
    progress.rollbacks = [*diverged.rollbacks, rollback]
    progress.health.anchors = diverged.health.anchors[:1]
    if state.streams:
        state.streams.load_state_dict(streams)
    for updater in state.updaters:
        updater.carry.clear()
        updater.metrics.clear()


def _admit(history: LossHistory, loss: float, has_rivals: bool) -> bool:
    """Adds a window's loss to the history, unless it has blown up. Returns whether it did."""
    if not math.isfinite(loss) or loss > _ceiling(history, has_rivals):
        history.high_in_a_row += 1
        return False
    history.high_in_a_row = 0
    history.recent = [*history.recent, loss][-_REMEMBERED:]
    if history.first is None:
        history.first = loss
    return True


def _ceiling(history: LossHistory, has_rivals: bool) -> float:
    """A rise must be large beside the noise and the level. Near 0 any is, so it must also undo some of the progress."""
    if history.first is None:
        return math.inf
    level = statistics.median(history.recent)
    noise = statistics.median([abs(after - before) for before, after in itertools.pairwise(history.recent)] or [0])
    rise = max(_NOISE_FACTOR * noise, _SHARE_OF_LEVEL * abs(level), _SHARE_OF_PROGRESS * abs(history.first - level))
    return level + (_RIVALRY_FACTOR * max(rise, 1) if has_rivals else rise)
