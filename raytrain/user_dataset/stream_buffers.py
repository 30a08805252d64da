"""Holds the samples that a worker's streams have given and training has not yet taken, and knows their places."""

import contextlib
import io
import itertools
import pickle
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from raytrain.user_dataset.loading import from_processes
from raytrain.user_dataset.streams import CHECKED_SAMPLES, Chunk, Place, Stream, digests_of

_Round = list[tuple[int, Chunk]]
"""The next chunk of each of some streams, with the stream's index."""


class _Buffer:
    """Holds one stream's chunks, of which the first has been taken up to `offset`."""

    def __init__(self, place: Place | None) -> None:
        self.chunks: deque[Chunk] = deque()
        self.offset = place.offset if place else 0
        self.count = -self.offset
        self.has_ended = place is not None and not place.upcoming


class StreamBuffers:
    """Reads some streams as far as it is asked to. Loader processes share them out, and read ahead."""

    def __init__(
        self, streams: list[Stream], places: dict[int, Place], processes: int, beat: Callable[[], None]
    ) -> None:
        """`beat` is called after each read, since finding a place may take long."""
        self.is_astray = False
        """Whether a stream has not given the samples that its place expected."""
        self._beat = beat
        self._buffers = {stream.index: _Buffer(places.get(stream.index)) for stream in streams}
        self._rounds: dict[int, Generator[_Round, None, None]] = {}
        streams = [stream for stream in streams if not self._buffers[stream.index].has_ended]
        groups = min(processes or len(streams), len(streams))
        for first in range(groups):
            source = _Rounds(streams[first::groups], places)
            rounds = source.from_a_process() if processes else source.rounds()
            self._rounds |= {stream.index: rounds for stream in source.streams}

    def ready(self, index: int, count: int) -> int:
        """How many of `count` more samples the stream has."""
        buffer = self._buffers[index]
        while buffer.count < count and not buffer.has_ended:
            for other, chunk in next(self._rounds[index]):
                self._add(self._buffers[other], chunk)
            self._beat()
        return max(0, min(buffer.count, count))

    def take(self, index: int, count: int) -> list[Any]:
        """Takes samples that are ready."""
        buffer = self._buffers[index]
        samples = itertools.chain.from_iterable(chunk.samples for chunk in buffer.chunks)
        taken = list(itertools.islice(samples, buffer.offset, buffer.offset + count))
        buffer.count -= count
        buffer.offset += count
        while buffer.chunks and buffer.offset >= len(buffer.chunks[0].samples):
            buffer.offset -= len(buffer.chunks.popleft().samples)
        return taken

    def places(self) -> dict[int, Place]:
        places = {}
        for index, buffer in self._buffers.items():
            places[index] = Place(0, 0, None, [])
            if self.ready(index, CHECKED_SAMPLES):
                first = buffer.chunks[0]
                places[index] = Place(
                    first.number, buffer.offset, first.state, digests_of(buffer.chunks, buffer.offset)
                )
        return places

    def close(self) -> None:
        for rounds in self._rounds.values():
            rounds.close()

    def _add(self, buffer: _Buffer, chunk: Chunk) -> None:
        if chunk.samples:
            buffer.chunks.append(chunk)
            buffer.count += len(chunk.samples)
        buffer.has_ended |= chunk.is_last
        self.is_astray |= chunk.is_astray


class _Rounds(IterableDataset[bytes]):
    """Reads some streams in turn."""

    def __init__(self, streams: list[Stream], places: dict[int, Place]) -> None:
        self.streams = streams
        self._places = places

    def rounds(self) -> Generator[_Round, None, None]:
        chunks = {stream.index: stream.chunks(self._places.get(stream.index)) for stream in self.streams}
        for found in itertools.zip_longest(*chunks.values()):
            yield [(index, chunk) for index, chunk in zip(chunks, found, strict=True) if chunk]

    def from_a_process(self) -> Generator[_Round, None, None]:
        with contextlib.closing(from_processes(self, 1)) as rounds:
            yield from map(from_another_process, rounds)

    def __iter__(self) -> Iterator[bytes]:
        return map(for_another_process, self.rounds())


class _Pickler(pickle.Pickler):
    """Copies only a tensor's own values. torch would copy all that it is a view of, or keep a file open for it."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor or value.layout != torch.strided or value.is_quantized:
            return NotImplemented
        content = value.detach().resolve_conj().contiguous().reshape(-1).view(torch.uint8).numpy()
        return _tensor_from, (content, value.dtype, value.shape)


def for_another_process(value: Any) -> bytes:
    """Serializes samples on their way between a run's own processes. `from_another_process` gives them back."""
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def from_another_process(content: bytes) -> Any:
    return pickle.loads(content)


def _tensor_from(content: Any, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return torch.from_numpy(content).view(dtype).reshape(shape) if content.size else torch.empty(shape, dtype=dtype)
