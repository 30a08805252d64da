"""Scores every token or example of a split once, across all workers."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from raytrain.data.batches import Lanes
from raytrain.engine.feed import on_device
from raytrain.engine.group import Group
from raytrain.engine.runtime import Runtime
from raytrain.engine.seeds import reseed
from raytrain.engine.sums import COUNT, Sums, means_of, terms_of
from raytrain.tasks.modes import evaluation_mode
from raytrain.tasks.task import Review, Sample, Slice, Task

_SECONDS_BETWEEN_VOTES = 1.0


class StopRequested(Exception):
    """Raised on all ranks at once."""


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    review: Review


@dataclass(frozen=True)
class Evaluator:
    task: Task
    runtime: Runtime
    group: Group
    seed: int
    should_stop: Callable[[], bool] = lambda: False

    def score(self, lanes: Lanes) -> Scores:
        sums = Sums(self.group)
        with self._evaluating():
            self._work_through(self._score_slices(lanes, sums))
        totals = sums.totals()
        metrics = {COUNT: int(totals[COUNT]), **self.task.summarize(means_of(totals), totals)}
        return Scores(metrics, Review(totals, Slice(on_device(next(lanes.read(0)), self.runtime.device))))

    def samples(self, review: Review) -> dict[str, Sample]:
        with self.group.pulse.doing("working"), self._evaluating(), self.runtime.autocast():
            reseed(self.runtime.device, self.seed, "samples")
            return self.task.samples(review)

    def _score_slices(self, lanes: Lanes, sums: Sums) -> Iterator[bool]:
        for lane in range(self.group.rank, lanes.count, self.group.size):
            carry = None
            for index, columns in enumerate(lanes.read(lane)):
                if carry:  # A lane may narrow to its last rows.
                    rows = len(next(iter(columns.values())))
                    carry = {name: state[-rows:] for name, state in carry.items()}
                reseed(self.runtime.device, self.seed, "evaluation", lane, index)
                with self.runtime.autocast():
                    loss = self.task.evaluate(Slice(on_device(columns, self.runtime.device), carry))
                sums.add(lane, terms_of(loss))
                carry = dict(loss.carry) if loss.carry else None
                yield True

    def _work_through(self, slices: Iterator[bool]) -> None:
        """Ranks have unequal work, so they meet by the clock to hear of a stop."""
        interval = _SECONDS_BETWEEN_VOTES if self.group.size > 1 else 0
        while True:
            until = time.monotonic() + interval
            while (busy := self._next(slices)) and time.monotonic() < until:
                pass
            anyone_busy, stop = self.group.any(busy, self.should_stop())
            if not anyone_busy:
                return
            if stop:
                raise StopRequested

    def _next(self, slices: Iterator[bool]) -> bool:
        with self.group.pulse.doing("working"):
            return next(slices, False)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        with evaluation_mode(self.task.model), torch.no_grad():
            yield
