"""Reads inputs through the user's own code: a Dataset, or the transform of data that is read in place."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from raytrain.config.data import CustomDataSettings
from raytrain.config.section import SettingError
from raytrain.config.settings import Config
from raytrain.data.prepared.store import DataStore
from raytrain.errors import InputError
from raytrain.prediction.inputs import Input, shown
from raytrain.prediction.readers import Reader
from raytrain.rng import CPU, reseed
from raytrain.storage.location import Location
from raytrain.user_code.importer import user_code_errors
from raytrain.user_dataset.datasets import collate_of, is_stream, make_dataset
from raytrain.user_dataset.loaders import loaders_for
from raytrain.user_dataset.loading import Request
from raytrain.user_dataset.samples import inputs_and_labels, items_of
from raytrain.user_dataset.schema import DatasetSchema


class DatasetReader(Reader):
    """Builds the run's Dataset on each input, as `data.test=INPUT` would, and takes its samples in order."""

    def __init__(self, names: Sequence[str], schema: DatasetSchema, settings: CustomDataSettings) -> None:
        self._schema = schema
        self._settings = settings
        self._names = names
        try:
            with user_code_errors(settings.kind):
                self._datasets = [self._made(name) for name in names]
        except InputError as error:
            raise InputError(f"Only the run's Dataset knows how to read an input, and {error}") from None
        self._collate = collate_of(settings, self._datasets[0])
        if not any(map(is_stream, self._datasets)):
            self.total = sum(map(len, self._datasets))

    def inputs(self) -> Iterator[Input]:
        for place, (name, dataset) in enumerate(zip(self._names, self._datasets, strict=True)):
            file = shown(Location.of(name).url)
            with user_code_errors(self._settings.kind):
                for index, sample in enumerate(dataset if is_stream(dataset) else itertools.repeat(None, len(dataset))):
                    yield Input({"file": file, "row": index + 1}, (place, index, sample))

    def load(self, inputs: list[Input]) -> list[Input]:
        return list(map(self._sample, inputs))

    def collate(self, contents: list[Any]) -> Any:
        with user_code_errors("Collating the samples"):
            if not self._settings.for_built_in_task:
                return self._collate(contents)
            label = self._schema.label_at
            if label in items_of(contents[0]):
                return {"inputs": inputs_and_labels(self._collate, contents, label)[0]}
            return {"inputs": {key: item for key, item in items_of(self._collate(contents)).items() if key != label}}

    def _made(self, name: str) -> Any:
        try:
            return make_dataset(self._settings.model_copy(update={"test": name}), "test")
        except SettingError as error:
            raise InputError(f"{name if error.key == 'test' else error.key} {error.problem}") from None

    def _sample(self, row: Input) -> Input:
        place, index, sample = row.content
        if is_stream(self._datasets[place]):
            return Input(row.origin, sample)
        reseed(CPU, "predict", index)
        try:
            return Input(row.origin, self._datasets[place][index])
        except Exception as error:  # The user's code may raise anything for a bad sample.
            return Input(row.origin, error=str(InputError(f"{type(error).__name__}: {error}")))


class TransformedReader(Reader):
    """Counts tar shards or Parquet as `data.test=INPUT` would, and loads their samples through `data.transform`."""

    def __init__(
        self, names: Sequence[str], schema: DatasetSchema, config: Config, stack: contextlib.ExitStack
    ) -> None:
        self._parts = []
        for name in names:
            data = config.data.model_copy(update={"test": [name]})
            settings = config.model_copy(update={"data": data})
            dataset = stack.enter_context(DataStore(settings, lambda _: None).read("test", schema))
            self._parts.append((name, dataset.splits["test"], loaders_for(settings, dataset, ["test"])["test"]))
        self.total = sum(len(split) for _, split, _ in self._parts)

    def inputs(self) -> Iterator[Input]:
        for place, (name, split, _) in enumerate(self._parts):
            file = shown(Location.of(name).url)
            yield from (Input({"file": file, "row": index + 1}, (place, index)) for index in range(len(split)))

    def collate(self, contents: list[Any]) -> Any:
        _, split, loader = self._parts[contents[0][0]]
        indices = np.array([index for _, index in contents])
        (columns,) = loader.load([Request(split.take(indices), ("test", 0, int(indices[0])), 0)])
        return columns
