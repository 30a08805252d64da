"""From the rows of a slice to what its task is given."""

import signal
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from raytrain.config.data import CustomDataSettings
from raytrain.config.section import SettingError
from raytrain.config.settings import Config
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.shards import Columns
from raytrain.rng import CPU, reseed
from raytrain.user_dataset.datasets import collate_of, make_dataset, origins

_GRACE_SECONDS = 60


class Request(NamedTuple):
    rows: Columns
    batch: tuple[int | str, ...]
    """Names its batch among all of the run's."""
    first: int
    """Its first row's place in that batch."""


class Loader:
    """Prepared rows are used as they are."""

    def load(self, requests: Iterable[Request]) -> Generator[Any, None, None]:
        return (request.rows for request in requests)


@dataclass(frozen=True)
class SampleLoader(Loader):
    dataset: Any
    collate: Callable[[list[Any]], Any]
    seed: int
    processes: int
    as_images: bool

    def load(self, requests: Iterable[Request]) -> Generator[Any, None, None]:
        if not self.processes:
            yield from map(self._in_this_process, requests)
            return
        # Forked, as a Dataset cannot be pickled if it holds a lambda or an open file.
        loader: DataLoader[Any] = DataLoader(
            self,  # type: ignore[arg-type]
            batch_size=None,
            sampler=requests,
            num_workers=self.processes,
            collate_fn=_unchanged,
            worker_init_fn=_leave_signals_to_the_worker,
            multiprocessing_context="fork",
        )
        yield from loader

    def __getitem__(self, request: Request) -> Any:
        samples = []
        for place, index in enumerate(request.rows["index"].tolist(), request.first):
            reseed(CPU, self.seed, "sample", *request.batch, place)
            samples.append(self.dataset[index])
        batch = self.collate(samples)
        if not self.as_images:
            return batch
        images, labels = batch[:2] if isinstance(batch, tuple | list) else list(batch.values())[:2]
        return {"image": images.permute(0, 2, 3, 1), "label": labels}

    def _in_this_process(self, request: Request) -> Any:
        """With one thread, as a loader process has. More could round differently."""
        if (threads := torch.get_num_threads()) == 1:
            return self[request]
        torch.set_num_threads(1)
        try:
            return self[request]
        finally:
            torch.set_num_threads(threads)


def loaders_for(config: Config, prepared: Dataset, splits: Iterable[str]) -> dict[str, Loader]:
    settings = config.data
    if not isinstance(settings, CustomDataSettings):
        return dict.fromkeys(splits, Loader())
    own, wanted = origins(settings), list(splits)
    try:
        datasets = {origin: make_dataset(settings, origin) for origin in dict.fromkeys(own[split] for split in wanted)}
        collates = {origin: collate_of(settings, dataset) for origin, dataset in datasets.items()}
    except SettingError as error:
        raise config.mistake(f"data.{error.key}", error.problem) from None
    for origin, dataset in datasets.items():
        indexed = sum(len(rows) for split, rows in prepared.splits.items() if own.get(split) == origin)
        if len(dataset) != indexed and len(prepared.splits) >= len([each for each in own.values() if each == origin]):
            problem = f"has {len(dataset):,} samples here, and had {indexed:,} when the run began"
            raise config.mistake(f"data.{origin}", f"{problem}. Restore its files, or use a new run.dir.")
    as_images = config.task.data_kind == "images"
    return {
        split: SampleLoader(datasets[own[split]], collates[own[split]], config.run.seed, settings.loaders, as_images)
        for split in wanted
    }


def _unchanged(batch: Any) -> Any:
    return batch


def _leave_signals_to_the_worker(_: int) -> None:
    """A signal to the process group must not take the loaders from a worker that has yet to save."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_GRACE_SECONDS))
