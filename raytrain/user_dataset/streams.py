"""Reads a user's IterableDataset in chunks, from its start or a saved place, as one of a DataLoader's processes."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
from PIL import Image
from torch.utils._pytree import tree_map
from torch.utils.data._utils import worker

from raytrain.config.data import CustomDataSettings
from raytrain.data.arrays import Columns, ragged
from raytrain.data.batches.shuffle import derive_seed
from raytrain.nested import Tensors, UnsavableError, pack, unpack
from raytrain.rng import CPU, reseed
from raytrain.user_dataset.datasets import make_dataset
from raytrain.user_dataset.loading import Loader, Request, one_thread
from raytrain.user_dataset.samples import Collate, digest_of

CHECKED_SAMPLES = 8
"""A place holds the digests of this many samples that come next."""
_AS_IF_ALONE = {"RANK": "0", "WORLD_SIZE": "1"}

State = tuple[str, Tensors]
"""A Dataset's `state_dict()`, packed."""


class Chunk(NamedTuple):
    """A chunk is the samples that are read under one seed. While a stream finds its place, it gives empty ones."""

    number: int
    samples: list[Any]
    state: State | None = None
    """The Dataset's, from before the previous chunk."""
    is_last: bool = False
    is_astray: bool = False
    """Whether the stream has not given the samples that its place expected."""


class Place(NamedTuple):
    """A place says where a stream goes on: at a sample within a chunk. With no samples `upcoming`, it has ended."""

    chunk: int
    offset: int
    state: State | None
    upcoming: list[str]

    def is_before(self, chunks: list[Chunk]) -> bool:
        """Whether these chunks, from its own on, have the samples that it expects."""
        return digests_of(chunks, self.offset) == self.upcoming


@dataclass(frozen=True)
class Stream:
    """This is one pass over share `index` of `count` of an IterableDataset, on a copy of its own."""

    settings: CustomDataSettings
    split: str
    seed: int
    chunk_size: int
    index: int = 0
    count: int = 1
    passes_done: int = 0
    is_probe: bool = False
    """Whether every share gets the same seeds, so that two differ only if the Dataset divides itself."""

    def dataset(self) -> Any:
        with _as_loader_process(None):
            dataset = make_dataset(self.settings, self.split)
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(self.passes_done)
        return dataset

    def samples(self) -> Iterator[Any]:
        return (sample for chunk in self.chunks() for sample in chunk.samples)

    def chunks(self, place: Place | None = None) -> Generator[Chunk, None, None]:
        """Goes to a place by its state if that leads to the expected samples, and otherwise reads up to it.

        A state may be incomplete, as that of a shuffle buffer is in Hugging Face's datasets.
        """
        if place is None:
            yield from self._read(0, None)
            return
        found: list[tuple[list[Chunk], Iterator[Chunk]]] = []
        if place.state:
            with contextlib.suppress(Exception):  # A fault that is not the state's shows again without it.
                found.append((yield from self._read_up_to(place, place.chunk - 1, place.state)))
        if not found or not place.is_before(found[0][0]):
            found.append((yield from self._read_up_to(place, 0, None)))
        if place.is_before(found[-1][0]):
            yield from itertools.chain(*found[-1])
        else:
            yield Chunk(place.chunk, [], is_astray=True)
            yield from itertools.chain(*found[0], [Chunk(place.chunk, [], is_last=True)])

    def divides_itself(self, count: int) -> bool:
        """Whether the Dataset gives each of `count` shares samples of its own."""
        if count == 1:
            return False
        first = replace(self, chunk_size=CHECKED_SAMPLES, count=count, is_probe=True)
        try:
            last = digests_of([next(replace(first, index=count - 1).chunks())])
        except Exception:  # webdataset raises if it has too few shards. Any other fault shows again in the whole.
            return False
        return bool(last) and last != digests_of([next(first.chunks())])

    def _read_up_to(
        self, place: Place, first: int, state: State | None
    ) -> Generator[Chunk, None, tuple[list[Chunk], Iterator[Chunk]]]:
        """Yields an empty chunk for each that it passes. Returns those with the place's samples, and the rest."""
        chunks = self._read(first, state)
        ahead: list[Chunk] = []
        for chunk in chunks:
            if chunk.number < place.chunk:
                yield Chunk(chunk.number, [])
                continue
            ahead.append(chunk)
            if len(ahead) * self.chunk_size >= place.offset + CHECKED_SAMPLES:
                break
        return ahead, chunks

    def _read(self, first: int, state: State | None) -> Iterator[Chunk]:
        """The first chunk always has the seed of chunk 0, so that what a generator draws as it starts is the same."""
        dataset = self.dataset()
        key = self.seed, "stream", self.split, self.passes_done
        share = 0 if self.is_probe else self.index
        seed = derive_seed(*key) % 2**31 + share
        info = worker.WorkerInfo(id=self.index, num_workers=self.count, seed=seed, dataset=dataset)
        has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        earlier = None
        for number in itertools.count(first):
            with _as_loader_process(info):
                reseed(CPU, *key, share, 0 if number == first else number)
                if number == first:
                    if state:
                        dataset.load_state_dict(unpack(*_copied(state)))
                    iterator = iter(dataset)
                samples = list(itertools.islice(iterator, self.chunk_size))
                is_last = len(samples) < self.chunk_size
                later = _state_of(dataset) if has_state and not is_last else None
            yield Chunk(number, samples, earlier, is_last)
            if is_last:
                return
            earlier = state
            state = later


@dataclass(frozen=True)
class StreamLoader(Loader):
    """Collates the samples that a stream has given. They stand in the place of a slice's rows."""

    loads_samples = True
    collate: Collate
    seed: int

    def load(self, requests: Iterable[Request]) -> Generator[Any, None, None]:
        return (self.collated(request) for request in requests)

    def collated(self, request: Request) -> Any:
        reseed(CPU, self.seed, "collate", *request.batch, request.first)
        with one_thread():
            return self.collate(list(request.rows["samples"]))


def as_rows(samples: Iterable[Any]) -> Columns:
    return {"samples": ragged(samples)}


def digests_of(chunks: Iterable[Chunk], offset: int = 0) -> list[str]:
    """Those of the first samples from `offset` on."""
    samples = itertools.chain.from_iterable(chunk.samples for chunk in chunks)
    checked = itertools.islice(samples, offset, offset + CHECKED_SAMPLES)
    return [digest_of(tree_map(_opened_up, sample), 0).hex() for sample in checked]


def _opened_up(value: Any) -> Any:
    if isinstance(value, Image.Image):
        return np.asarray(value)
    if isinstance(value, Mapping) or (dataclasses.is_dataclass(value) and hasattr(value, "__dict__")):
        return tree_map(_opened_up, dict(value if isinstance(value, Mapping) else vars(value)))
    return value


def _state_of(dataset: Any) -> State | None:
    """None if only a pickle could store it. The stream's place is then found by counting."""
    try:
        return _copied(pack(dataset.state_dict(), "The Dataset's state"))
    except UnsavableError:
        return None


def _copied(state: State) -> State:
    layout, tensors = state
    return layout, {name: tensor.clone() for name, tensor in tensors.items()}


@contextlib.contextmanager
def _as_loader_process(info: worker.WorkerInfo | None) -> Iterator[None]:
    """Within the block, `get_worker_info` gives `info`, and there are no other ranks that a Dataset could divide by."""
    variables = {name: os.environ[name] for name in _AS_IF_ALONE if name in os.environ}
    world = dist.GroupMember.WORLD
    own_info = worker._worker_info
    os.environ.update({name: _AS_IF_ALONE[name] for name in variables})
    dist.GroupMember.WORLD = None
    worker._worker_info = info
    try:
        with one_thread():
            yield
    finally:
        worker._worker_info = own_info
        dist.GroupMember.WORLD = world
        os.environ.update(variables)
