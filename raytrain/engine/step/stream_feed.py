"""Makes each batch of the next samples of a user's IterableDataset. Its streams belong to slices, not to ranks."""

import itertools
import math
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from raytrain.data.batches.base import Position
from raytrain.deferred import computed
from raytrain.engine.progress import Progress
from raytrain.engine.step.feed import Batch, Feed
from raytrain.errors import InputError
from raytrain.nested import pack, unpack
from raytrain.user_dataset.loading import Request
from raytrain.user_dataset.stream_batches import StreamBatches
from raytrain.user_dataset.stream_buffers import StreamBuffers, for_another_process, from_another_process
from raytrain.user_dataset.streams import Place, as_rows

Samples = dict[int, list[Any]]
"""By the index of their slice or stream."""


@dataclass
class StreamFeed(Feed):
    """Each slice has a stream of its own, if the Dataset divides itself. Otherwise every rank reads the one whole.

    Where one stream runs out the others fill its slice, so only an epoch's last batch is short. A pass ends when all
    have run out. An epoch ends then, or once it has had as many samples as the Dataset states.
    """

    batches: StreamBatches
    progress: Progress

    def __post_init__(self) -> None:
        super().__post_init__()
        self._sizes = self._slice_sizes(self.batches.batch_size)
        self._position = Position(0, 0)
        self._per_epoch = self.batches.per_epoch
        self._samples_done = 0
        self._passes_done = 0
        self._is_divided: bool | None = None
        self._places: dict[int, Place] = {}
        """Where the streams are, until they are opened."""
        self._buffers: StreamBuffers | None = None
        self._said: set[str] = set()

    def take(self, position: Position) -> list[Batch]:
        is_first = self._buffers is None
        start = time.perf_counter()
        self._position = position
        with self.group.tracker.doing("working"):
            batches = [self._next_batch() for _ in range(self.per_step)]
        if not is_first:
            self.seconds_waited += time.perf_counter() - start
        return batches

    def advance(self, progress: Progress) -> None:
        progress.epoch, progress.batch = self._position
        progress.batches_per_epoch = self._per_epoch

    def close(self) -> None:
        if self._buffers:
            self._buffers.close()
            self._buffers = None

    def state_dict(self) -> dict[str, Any]:
        """Gives every rank the places of all streams. All ranks must call it."""
        places = self._places
        if self._buffers:
            with self.group.tracker.doing("working"):
                places = self._gathered(self._buffers.places())
        state = {
            "position": self._position,
            "counts": (self._per_epoch, self._samples_done, self._passes_done),
            "slice_size": self.slice_size,
            "is_divided": self._is_divided,
            "places": places,
        }
        layout, tensors = pack(state, "The stream")
        return {"values": layout, "tensors": tensors}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if "values" not in saved:
            return
        state = unpack(saved["values"], {name: computed(tensor) for name, tensor in saved.get("tensors", {}).items()})
        if state["is_divided"] and state["slice_size"] != self.slice_size:
            raise InputError(
                f"This run's stream is divided among slices of {state['slice_size']} rows, and would give other "
                f"samples to slices of {self.slice_size}. Set train.micro_batch_size={state['slice_size']}."
            )
        self.close()
        self._position = Position(*state["position"])
        self._per_epoch, self._samples_done, self._passes_done = state["counts"]
        self._is_divided = state["is_divided"]
        self._places = {index: Place(*place) for index, place in state["places"].items()}
        self.advance(self.progress)

    def _next_batch(self) -> Batch:
        position = self._position
        facts = self.batches.facts
        left = facts.length - self._samples_done if facts.length and facts.is_stated else math.inf
        self._buffers = self._buffers or self._open()
        rows, samples, has_more = self._draw(self._buffers, int(min(self.batches.batch_size, left)))
        if not rows:
            raise InputError(f"The stream has no samples left for epoch {position.epoch + 1}. Check its files.")
        slices = {index: self._collated(as_rows(samples[index]), index) for index in self.own if samples.get(index)}
        if self.never_idle and not slices:
            slices = {0: self._collated(self.batches.read(position, 0, min(rows, self.slice_size)), 0)}
        epoch = position.epoch + position.batch / self._per_epoch
        self._count_batch(rows, ends_epoch=rows == left or not has_more)
        if not has_more:
            self.close()
            self._places = {}
            self._passes_done += 1
        elif rows == left:
            self._say(
                "note", "The stream has more samples than its length, so each epoch goes on where the last ended."
            )
        return Batch(position, epoch, rows, math.ceil(rows / self.slice_size), 1.0, slices)

    def _count_batch(self, rows: int, ends_epoch: bool) -> None:
        """An epoch is taken to be as long as the last, or as it has proved to be so far."""
        epoch, batch = self._position
        self._per_epoch = batch + 1 if ends_epoch else max(self._per_epoch, batch + 2)
        self._position = Position(epoch + 1, 0) if ends_epoch else Position(epoch, batch + 1)
        self._samples_done = 0 if ends_epoch else self._samples_done + rows

    def _open(self) -> StreamBuffers:
        whole = replace(self.batches.whole, passes_done=self._passes_done)
        count = len(self._sizes)
        if self._is_divided is None:
            is_divided = self.group.rank == 0 and whole.divides_itself(count)
            with self.group.tracker.waiting():
                self._is_divided = self.group.broadcast_object(is_divided)
        streams = [whole]
        if self._is_divided:
            streams = [replace(whole, index=index, count=count, chunk_size=self._sizes[index]) for index in self.own]
        elif self.group.world_size > 1:
            self._say(
                "note",
                f"The Dataset does not give {count} slices samples of their own, so every worker reads all of it. It "
                "would be quicker if it divided itself by get_worker_info(), and had a shard for each slice.",
            )
        return StreamBuffers(streams, self._places, whole.settings.loaders, self.group.tracker.beat)

    def _draw(self, buffers: StreamBuffers, wanted: int) -> tuple[int, Samples, bool]:
        """Returns the batch's rows, the samples of this rank's slices, and whether any stream has more."""
        quotas = self._slice_sizes(wanted) if self._is_divided else [wanted]
        own = self.own if self._is_divided else [0]
        while True:
            answers = self._gathered(
                {index: (buffers.ready(index, quotas[index] + 1), buffers.is_astray) for index in own}
            )
            live = [index for index, (ready, _) in sorted(answers.items()) if ready > quotas[index]]
            quotas = [min(quota, answers[index][0]) for index, quota in enumerate(quotas)]
            missing = wanted - sum(quotas)
            if not missing or not live:
                break
            for turn, index in enumerate(live):
                quotas[index] += (missing + turn) // len(live)
        if any(is_astray for _, is_astray in answers.values()):
            self._say(
                "warning",
                "The stream does not give the samples that it gave before this start, so some may be repeated or "
                "missed, and the weights will not equal an unbroken run's. Its files, its code or its random numbers "
                "have changed.",
            )
        taken = {index: buffers.take(index, quotas[index]) for index in own}
        return sum(quotas), self._as_slices(taken, quotas), bool(live)

    def _as_slices(self, taken: Samples, counts: list[int]) -> Samples:
        """Leaves each slice its own stream's samples, and fills it up with those that others have to spare."""
        sizes = self._slice_sizes(sum(counts))
        if counts == sizes:
            return taken
        counts = counts + [0] * (len(sizes) - len(counts))
        spare = {index: samples[sizes[index] :] for index, samples in taken.items()}
        if self._is_divided:
            sent = self._gathered({index: for_another_process(samples) for index, samples in spare.items()})
            spare = {index: from_another_process(sent[index]) for index in sorted(sent)}
        take_spare = partial(itertools.islice, itertools.chain.from_iterable(spare.values()))
        return {
            index: [*taken.get(index, [])[:size], *take_spare(max(0, size - counts[index]))]
            for index, size in enumerate(sizes)
        }

    def _slice_sizes(self, rows: int) -> list[int]:
        """The rows of each slice of a full batch, if the batch has only so many."""
        starts = range(0, self.batches.batch_size, self.slice_size)
        return [max(0, min(self.slice_size, rows - start)) for start in starts]

    def _collated(self, rows: Any, index: int) -> Any:
        (collated,) = self.loader.load([Request(rows, self._position, index * self.slice_size)])
        return collated

    def _gathered(self, own: dict[int, Any]) -> dict[int, Any]:
        """Joins what the ranks know of their streams. An undivided one is known to all."""
        if not self._is_divided:
            return own
        with self.group.tracker.waiting():
            return {index: value for part in self.group.all_gather_object(own) for index, value in part.items()}

    def _say(self, kind: str, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.messages.append((kind, text))
