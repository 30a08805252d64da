"""Turns the prepared rows of a slice into what its task is given. For a user's Dataset, that loads the samples."""

import os
import signal
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from raytrain.config.data import CustomDataSettings
from raytrain.config.section import SettingError
from raytrain.config.settings import Config
from raytrain.data.arrays import Columns
from raytrain.data.prepared.dataset import Dataset
from raytrain.rng import CPU, reseed
from raytrain.user_dataset.datasets import collate_of, make_dataset, origins
from raytrain.user_dataset.labels import LabelCoding
from raytrain.user_dataset.samples import Collate, Key, inputs_and_labels
from raytrain.user_dataset.schema import DatasetSchema

_GRACE_SECONDS = 60


class Request(NamedTuple):
    """A request asks a loader for one slice. Its place in the run seeds the samples."""

    rows: Columns
    batch: tuple[int | str, ...]
    """Names its batch among all of the run's."""
    first: int
    """Its first row's place in that batch."""


class Loader:
    """A loader gives the data of each request, in order. This one passes prepared rows on as they are."""

    def load(self, requests: Iterable[Request]) -> Generator[Any, None, None]:
        return (request.rows for request in requests)


@dataclass(frozen=True)
class SampleLoader(Loader):
    """Loads and collates the samples of a user's Dataset whose indices the rows hold, each under its own seed."""

    dataset: Any
    collate: Collate
    seed: int
    processes: int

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
        return self.collate(samples)

    def _in_this_process(self, request: Request) -> Any:
        """Loads with one thread, as a loader process does. More could round differently."""
        threads = torch.get_num_threads()
        if threads == 1:
            return self[request]
        torch.set_num_threads(1)
        try:
            return self[request]
        finally:
            torch.set_num_threads(threads)


@dataclass(frozen=True)
class _LabelledCollate:
    """Collates for a built-in task, which gets the `inputs` by their keys, or one `image`, and the coded `label`."""

    collate: Collate
    label_key: Key | None
    coding: LabelCoding
    as_images: bool

    def __call__(self, samples: list[Any]) -> dict[str, Any]:
        inputs, labels = inputs_and_labels(self.collate, samples, self.label_key)
        labels = self.coding.tensor(labels)
        if not self.as_images:
            return {"inputs": inputs, "label": labels}
        # From (rows, channels, height, width) to channels last, as prepared images are.
        images = next(iter(inputs.values())).permute(0, 2, 3, 1)
        return {"image": images, "label": labels if labels.ndim == 1 else labels.argmax(1)}


def loaders_for(config: Config, prepared: Dataset, splits: Iterable[str]) -> dict[str, Loader]:
    """A loader for each split. Splits that are read from one Dataset share it, so it is built once."""
    settings = config.data
    if not isinstance(settings, CustomDataSettings):
        return dict.fromkeys(splits, Loader())
    schema = prepared.schema
    origin_of = origins(settings)
    wanted = {split: origin_of[split] for split in splits}
    loaders = {}
    for origin in dict.fromkeys(wanted.values()):
        try:
            dataset = make_dataset(settings, origin)
            collate = collate_of(settings, dataset)
        except SettingError as error:
            raise config.mistake(f"data.{error.key}", error.problem) from None
        sharing = [split for split in origin_of if origin_of[split] == origin]
        indexed = sum(len(rows) for split, rows in prepared.splits.items() if split in sharing)
        # Data that was prepared for one split alone has only part of the index.
        if len(dataset) != indexed and len(prepared.splits) >= len(sharing):
            problem = f"has {len(dataset):,} samples here, and had {indexed:,} when the run began"
            raise config.mistake(f"data.{origin}", f"{problem}. Restore its files, or use a new run.dir.")
        if settings.for_built_in_task:
            assert isinstance(schema, DatasetSchema)
            coding = LabelCoding(schema.classes or [], schema.multi_label)
            collate = _LabelledCollate(collate, schema.label_at, coding, as_images=not config.task.takes_any_input)
        loaders[origin] = SampleLoader(dataset, collate, config.run.seed, settings.loaders)
    return {split: loaders[origin] for split, origin in wanted.items()}


def _unchanged(batch: Any) -> Any:
    return batch


def _leave_signals_to_the_worker(_: int) -> None:
    """A signal to the process group must not take the loaders from a worker that has yet to save."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_GRACE_SECONDS))
    signal.signal(signal.SIGALRM, lambda *_: os._exit(0))  # At any other status, torch would break off a long save.
