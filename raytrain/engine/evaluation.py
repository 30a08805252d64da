"""Scores every token or example of a split once, across all workers."""

import contextlib
import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from raytrain.data.batches.base import Lanes
from raytrain.engine.distributed.group import Group
from raytrain.engine.runtime import Runtime
from raytrain.engine.step.carry import packed_rows
from raytrain.engine.step.feed import on_device
from raytrain.engine.step.sums import COUNT, Sums, means_of, terms_of
from raytrain.nested import unpack
from raytrain.rng import reseed
from raytrain.tasks.modes import evaluation_mode
from raytrain.tasks.task import Review, Slice, Task
from raytrain.user_dataset.loading import Loader, Request

_SECONDS_BETWEEN_VOTES = 1.0


class StopRequested(Exception):
    """Raised on all ranks at once."""


@dataclass(frozen=True)
class EvalSplit:
    """A split, ready to be scored."""

    split: str
    lanes: Lanes
    loader: Loader


@dataclass(frozen=True)
class Evaluator:
    task: Task
    runtime: Runtime
    group: Group
    seed: int
    should_stop: Callable[[], bool] = lambda: False

    def score(self, trial: EvalSplit, step: int, epoch: float = 0.0) -> Review:
        sums, first = Sums(self.group), list[Slice]()
        gathered: dict[str, Tensor] = {}
        with (
            self.evaluating(),
            contextlib.closing(
                self._score_slices(trial, Slice(None, None, epoch, step), sums, gathered, first)
            ) as slices,
        ):
            self._work_through(slices)
        totals = sums.totals()
        means, totals = means_of(totals), totals | self.group.all_gather_rows(gathered)
        metrics = {name: float(value) for name, value in self.task.summarize(means, totals).items()}
        return Review(totals, next(iter(first), None), {COUNT: int(totals[COUNT]), **metrics}, trial.split, step)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        with evaluation_mode(self.task.model), torch.no_grad():
            yield

    @contextlib.contextmanager
    def working_alone(self, *key: int | str) -> Iterator[None]:
        """For what one rank does with the model after an evaluation."""
        with self.group.tracker.doing("working"), self.evaluating(), self.runtime.autocast():
            reseed(self.runtime.device, self.seed, *key)
            yield

    def _score_slices(
        self, trial: EvalSplit, when: Slice, sums: Sums, gathered: dict[str, Tensor], first: list[Slice]
    ) -> Generator[bool, None, None]:
        device, carried = self.runtime.device, None
        requests, requested = itertools.tee(
            _requests(trial, range(self.group.rank, trial.lanes.count, self.group.world_size))
        )
        with contextlib.closing(trial.loader.load(requested)) as loaded:
            for columns, request in zip(loaded, requests, strict=True):
                *_, lane, index = request.batch
                rows, carry = len(next(iter(request.rows.values()))), None
                if carried and index:  # A lane may narrow to its last rows.
                    carry = unpack(carried[0], {name: state[-rows:] for name, state in carried[1].items()})
                first += [] if first else [Slice(on_device(columns, device), None, when.epoch, when.step)]
                reseed(device, self.seed, "evaluation", lane, index)
                with self.runtime.autocast():
                    loss = self.task.evaluate(Slice(on_device(columns, device), carry, when.epoch, when.step))
                sums.add(int(lane), terms_of(loss, device))
                gathered |= {f"{lane:012}{index:012}/{name}": each for name, each in loss.gather.items()}
                carried = None if loss.carry is None else packed_rows(loss.carry, rows)
                yield True

    def _work_through(self, slices: Iterator[bool]) -> None:
        """Ranks have unequal work, so they meet by the clock to hear of a stop."""
        interval = _SECONDS_BETWEEN_VOTES if self.group.world_size > 1 else 0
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
        with self.group.tracker.doing("working"):
            return next(slices, False)


def _requests(trial: EvalSplit, lanes: Iterable[int]) -> Iterator[Request]:
    for lane in lanes:
        for index, rows in enumerate(trial.lanes.read(lane)):
            yield Request(rows, (trial.split, lane, index), 0)
