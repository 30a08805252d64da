"""Scores every token or example of a split once, across all ranks."""

import contextlib
import itertools
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from raytrain.data.batches.base import Lanes
from raytrain.engine.distributed.group import Group
from raytrain.engine.runtime import Runtime
from raytrain.engine.sharding.passes import Passes
from raytrain.engine.step.carry import pack_carry
from raytrain.engine.step.clock import Clock
from raytrain.engine.step.single_row import single_row_batch_norm
from raytrain.engine.step.snapshot import MutableState, Snapshot
from raytrain.engine.step.sums import COUNT, MetricSums, means_of, terms_of
from raytrain.engine.step.transfer import on_device
from raytrain.nested import unpack
from raytrain.rng import reseed
from raytrain.tasks.task import Review, Slice, Task, evaluation_mode
from raytrain.user_dataset.loading import Loader, Request

T = TypeVar("T")

_SECONDS_BETWEEN_VOTES = 1.0


class StopRequested(Exception):
    """Says that the run is to save and stop. It is raised on all ranks at once."""


@dataclass(frozen=True)
class EvalSplit:
    """Holds a split that is cut into lanes, ready to be scored."""

    name: str
    lanes: Lanes
    loader: Loader


@dataclass
class _Results:
    """Collects what one rank's slices have given so far."""

    sums: MetricSums
    rows: dict[str, Tensor] = field(default_factory=dict)
    """What each loss asked to have gathered, under keys that sort in the split's order."""
    example: Slice | None = None


@dataclass(frozen=True)
class Evaluator:
    """Runs a task's `evaluate` over a split. Each rank takes whole lanes, so the world size changes no score."""

    task: Task
    mutable: MutableState
    runtime: Runtime
    group: Group
    seed: int
    should_stop: Callable[[], bool] = lambda: False
    passes: Passes | None = None

    def score(self, split: EvalSplit, step: int, epoch: float = 0.0) -> Review:
        """Scores the model as it is. All ranks must call it."""
        results = _Results(MetricSums(self.group, split.lanes.count))
        with self.inference(), contextlib.closing(self._score_slices(split, step, epoch, results)) as slices:
            self._run_until_done(slices)
        totals = results.sums.totals()
        means = means_of(totals)
        totals |= self.group.all_gather_rows(results.rows)
        metrics = {name: float(value) for name, value in self.task.summarize(means, totals).items()}
        return Review(totals, results.example, {COUNT: int(totals[COUNT]), **metrics}, split.name, step)

    def on_one_rank(self, call: Callable[[], object], *seed_key: int | str) -> None:
        """Runs what rank 0 alone does after an evaluation, such as sampling. All ranks must call it."""

        def run() -> None:
            if self.group.rank == 0:
                with self.group.tracker.doing("working"), self.inference(), self.runtime.autocast():
                    reseed(self.runtime.device, self.seed, *seed_key)
                    call()

        with self.inference():  # All ranks change modes together, since a module may act on that.
            self._run(run)

    @contextlib.contextmanager
    def inference(self) -> Iterator[None]:
        with evaluation_mode(self.mutable.root), torch.no_grad(), self.runtime.relaxed():
            yield

    def _score_slices(
        self, split: EvalSplit, step: int, epoch: float, results: _Results
    ) -> Generator[bool, None, None]:
        """Scores this rank's slices into `results`, and yields True after each."""
        device = self.runtime.device
        packed_carry = None
        clock = Clock(self.task, device).at(epoch, step)
        snapshot = Snapshot(self.mutable)
        requests, ahead = itertools.tee(self._requests(split))
        with contextlib.closing(split.loader.load(ahead)) as loaded:
            for columns, request in zip(loaded, requests, strict=True):
                *_, lane, index = request.batch
                size = len(next(iter(request.rows.values())))
                carry = None
                if packed_carry and index != 0:  # A lane may narrow to its last rows.
                    layout, tensors = packed_carry
                    carry = unpack(layout, {name: tensor[-size:] for name, tensor in tensors.items()})
                if results.example is None:
                    results.example = Slice(on_device(columns, device), None, *clock)
                reseed(device, self.seed, "evaluation", lane, index)
                with self.runtime.autocast(), single_row_batch_norm() if size == 1 else contextlib.nullcontext():
                    loss = self.task.evaluate(Slice(on_device(columns, device), carry, *clock))
                results.sums.add(int(lane), terms_of(loss, device))
                results.rows |= {f"{lane:012}{index:012}/{name}": rows for name, rows in loss.gather.items()}
                snapshot.restore()  # Or a slice's result, and training, would depend on the slices that this rank ran.
                packed_carry = None if loss.carry is None else pack_carry(loss.carry, size)
                yield True

    def _run(self, call: Callable[[], T]) -> T:
        return self.passes.infer(call) if self.passes else call()

    def _requests(self, split: EvalSplit) -> Iterator[Request]:
        for lane in self.group.share(split.lanes.count):
            for index, rows in enumerate(split.lanes.read(lane)):
                yield Request(rows, (split.name, lane, index), 0)

    def _run_until_done(self, slices: Iterator[bool]) -> None:
        """Exhausts `slices` on every rank. The ranks have unequal work, so they vote on a stop by the clock."""
        interval = _SECONDS_BETWEEN_VOTES if self.group.world_size > 1 and not self.passes else 0
        next_vote = time.monotonic() + interval
        while True:
            with self.group.tracker.doing("working"):
                busy = self._run(lambda: next(slices, False))
            if busy and time.monotonic() < next_vote:
                continue
            anyone_busy, stop = self.group.any(busy, self.should_stop())
            if not anyone_busy:
                return
            if stop:
                raise StopRequested
            next_vote = time.monotonic() + interval
