"""Turns the prepared rows of a slice into what its task is given. For an index, that loads the samples."""

import contextlib
import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from raytrain.data.arrays import Columns, row_count
from raytrain.data.batches.shuffle import derive_seed
from raytrain.errors import RaytrainError
from raytrain.heap import keep_freed_memory
from raytrain.rng import CPU, seed_generators
from raytrain.user_dataset.samples import Collate

_GRACE_SECONDS = 60


class Request(NamedTuple):
    """A request asks a loader for one slice. Its place in the run seeds the samples."""

    rows: Columns
    batch: tuple[int | str, ...]
    """Names its batch among all of the run's: by a position, or in an evaluation first by the split."""
    first: int
    """Its first row's place in that batch."""

    @property
    def is_training(self) -> bool:
        return not isinstance(self.batch[0], str)

    @property
    def split(self) -> str:
        return "train" if self.is_training else str(self.batch[0])


class Loader:
    """A loader gives the data of each request, in order. This one passes prepared rows on as they are."""

    loads_samples = False

    def load(self, requests: Iterable[Request]) -> Generator[Any, None, None]:
        return (request.rows for request in requests)


class SeededLoader(Loader, ABC):
    """Loads each sample under its own seed, in this process or in several others."""

    loads_samples = True

    def __init__(self, seed: int, processes: int) -> None:
        self._seed = seed
        self._processes = processes

    @abstractmethod
    def sample(self, request: Request, index: int) -> Any:
        """Loads the sample of the request's row at `index`."""

    @abstractmethod
    def collated(self, request: Request, samples: list[Any]) -> Any: ...

    def reseed(self, seed: int) -> None:
        seed_generators(CPU, seed)

    def load(self, requests: Iterable[Request]) -> Generator[Any, None, None]:
        if self._processes:
            yield from mapped_in_processes(self.__getitem__, self._processes, requests)
            return
        for request in requests:
            with one_thread():
                loaded = self[request]
            yield loaded

    def __getitem__(self, request: Request) -> Any:
        samples = []
        for index in range(row_count(request.rows)):
            self.reseed(derive_seed(self._seed, "sample", *request.batch, request.first + index))
            samples.append(self.sample(request, index))
        return self.collated(request, samples)


class SampleLoader(SeededLoader):
    """Loads and collates the samples of a user's Dataset whose indices the rows hold."""

    def __init__(self, dataset: Any, collate: Collate, seed: int, processes: int) -> None:
        super().__init__(seed, processes)
        self._dataset = dataset
        self._collate = collate

    def sample(self, request: Request, index: int) -> Any:
        return self._dataset[int(request.rows["index"][index])]

    def collated(self, request: Request, samples: list[Any]) -> Any:
        return self._collate(samples)


class _CatchingErrors:
    """Returns raytrain's own errors from a loader process. torch would put a traceback into their messages."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, request: Any) -> Any:
        try:
            return self._function(request)
        except RaytrainError as error:
            return error


def mapped_in_processes(
    function: Callable[[Any], Any], processes: int, requests: Iterable[Any]
) -> Generator[Any, None, None]:
    """Yields the function's result for each request, in order, with few computed ahead."""
    with contextlib.closing(from_processes(_CatchingErrors(function), processes, requests)) as results:
        yield from map(_unless_error, results)


def from_processes(
    dataset: Any, processes: int, requests: Iterable[Request] | None = None
) -> Generator[Any, None, None]:
    """Yields a Dataset's items. It forks, since one that holds a lambda or an open file cannot be pickled."""
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=requests,
        num_workers=processes,
        collate_fn=_unchanged,
        worker_init_fn=_start_loader,
        multiprocessing_context="fork",
    )
    items: Any = iter(loader)
    try:
        yield from items
    finally:
        items._shutdown_workers()  # A traceback would keep them until Python exits, whose SIGTERM they outlast.


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Computes with one thread, as a loader process does. More could round differently."""
    threads = torch.get_num_threads()
    if threads == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _unless_error(result: Any) -> Any:
    if isinstance(result, RaytrainError):
        raise result
    return result


def _unchanged(batch: Any) -> Any:
    return batch


def _start_loader(_: int) -> None:
    keep_freed_memory()
    _leave_signals_to_the_worker()


def _leave_signals_to_the_worker() -> None:
    """A signal to the process group must not take the loaders from a worker that has yet to save."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_GRACE_SECONDS))
    signal.signal(signal.SIGALRM, lambda *_: os._exit(0))  # At any other status, torch would break off a long save.
