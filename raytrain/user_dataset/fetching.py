"""Fetches the pieces that the next batches need into the node's cache, while the present ones are decoded."""

import itertools
from collections import OrderedDict, deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from raytrain.data.in_place.pieces import PieceReader
from raytrain.user_dataset.loading import Request

_BATCHES_AHEAD = 16
_SHARE_OF_CACHE_AHEAD = 0.25
_FETCHES_AT_ONCE = 8
_BATCHES_BETWEEN_USES = 64  # A piece that is still needed after so many is marked as used again.


class _Fetch(NamedTuple):
    """This is a piece on its way, and the number of the batch that asked for it."""

    batch: int
    arrival: Future[None]


class _Pending(NamedTuple):
    """This is a request whose pieces are on their way. `size` is the bytes that it was the first to ask for."""

    batch: int
    request: Request
    fetches: list[_Fetch]
    size: int

    def arrived(self) -> Request:
        for fetch in self.fetches:
            fetch.arrival.result()
        return self.request


def fetched_ahead(requests: Iterator[Request], reader: PieceReader) -> Generator[Request, None, None]:
    """Yields each request once its pieces are in the cache."""
    pool = ThreadPoolExecutor(_FETCHES_AT_ONCE, "raytrain-fetch")
    recent: OrderedDict[bytes, _Fetch] = OrderedDict()
    pending: deque[_Pending] = deque()
    room = reader.cache.limit * _SHARE_OF_CACHE_AHEAD
    try:
        for batch, (_, slices) in enumerate(itertools.groupby(requests, lambda request: request.batch)):
            while recent and next(iter(recent.values())).batch < batch - _BATCHES_BETWEEN_USES:
                recent.popitem(last=False)
            for request in slices:
                pieces = {piece.extent.sha256: piece for piece in request.rows["piece"]}
                new = {key: piece for key, piece in pieces.items() if key not in recent and reader.needs_copy(piece)}
                recent.update((key, _Fetch(batch, pool.submit(reader.fetch, piece))) for key, piece in new.items())
                size = sum(piece.extent.size for piece in new.values())
                pending.append(_Pending(batch, request, [recent[key] for key in pieces if key in recent], size))
                room -= size
                while pending and (pending[0].batch <= batch - _BATCHES_AHEAD or room < 0):
                    room += pending[0].size
                    yield pending.popleft().arrived()
        yield from map(_Pending.arrived, pending)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
