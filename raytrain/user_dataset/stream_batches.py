"""What stands for the batches and the lanes of a split that is a stream."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from raytrain.config.data import CustomDataSettings
from raytrain.config.settings import Config
from raytrain.data.arrays import Columns
from raytrain.data.batches.base import UNKNOWN_EPOCH, Batches, Lanes, LaneSizes, Position
from raytrain.data.prepared.manifest import StreamManifest
from raytrain.errors import InputError
from raytrain.user_code.importer import user_code_errors
from raytrain.user_dataset.streams import Stream, as_rows


class StreamBatches(Batches):
    """A stream has no batch at a position. This gives the expected length of an epoch, and the first samples to try."""

    def __init__(self, config: Config, facts: StreamManifest) -> None:
        self.facts = facts
        self.batch_size = config.train.batch_size
        self.whole = _whole(config, "train", self.batch_size)
        self.per_epoch = math.ceil(facts.length / self.batch_size) if facts.length else UNKNOWN_EPOCH
        self._first: dict[int, Columns] = {}

    def read(self, position: Position, start: int, stop: int) -> Columns:
        if (count := stop - start) not in self._first:
            with user_code_errors(self.whole.settings.kind):
                self._first[count] = as_rows(next(replace(self.whole, chunk_size=count).chunks()).samples)
        return self._first[count]


def stream_lanes(config: Config, split: str, facts: StreamManifest, sizes: LaneSizes) -> Lanes:
    """A lane for each slice of a batch if the Dataset divides itself, and otherwise one."""
    whole = _whole(config, split, sizes.slice_size)
    count = sizes.lane_count(sizes.batch_size)
    if not whole.divides_itself(count):
        count = 1
    limits = [facts.length] if facts.is_stated and facts.length else []
    if sizes.max_batches:
        limits.append(math.ceil(sizes.max_batches * sizes.batch_size / count))

    def read(lane: int) -> Iterator[Columns]:
        samples = itertools.islice(replace(whole, index=lane, count=count).samples(), min(limits, default=None))
        done = 0
        while some := list(itertools.islice(samples, sizes.slice_size)):
            done += len(some)
            if not limits and done > config.data.valid_limit:
                raise InputError(
                    f"data.{split} has given over {config.data.valid_limit:,} samples, and may have no end. Set "
                    "eval.max_batches, or give the Dataset a __len__."
                )
            yield as_rows(some)

    return Lanes(count, read)


def _whole(config: Config, split: str, chunk_size: int) -> Stream:
    assert isinstance(config.data, CustomDataSettings)
    return Stream(config.data, split, config.run.seed, chunk_size)
