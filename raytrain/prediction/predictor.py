"""Runs a trained task on batches of inputs, in this process or in several."""

import contextlib
import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import torch

from raytrain.config.data import CustomDataSettings, TableSettings
from raytrain.config.sequences import TextsSettings
from raytrain.data.images.schema import ImageSchema
from raytrain.data.sequences.schema import TextsSchema
from raytrain.data.tables.schema import TableSchema
from raytrain.engine.checkpoint.trained import Trained
from raytrain.engine.runtime import is_out_of_memory
from raytrain.engine.step.transfer import on_device
from raytrain.errors import InputError, TrainingError
from raytrain.prediction.inputs import Input
from raytrain.prediction.own_data import DatasetReader, TransformedReader
from raytrain.prediction.readers import ImageReader, Reader, TableReader, TextReader
from raytrain.rng import reseed
from raytrain.tasks.classifier import Classification
from raytrain.tasks.regression import Regression
from raytrain.tasks.seq2seq import Seq2Seq
from raytrain.tasks.serving_inputs import input_keys, named_outputs
from raytrain.tasks.task import Slice
from raytrain.tasks.transforms import as_input
from raytrain.user_code.importer import user_code_errors
from raytrain.user_dataset.loading import mapped_in_processes
from raytrain.user_dataset.samples import items_of
from raytrain.user_dataset.schema import DatasetSchema

_BATCHES_WORTH_WORKERS = 8

Prediction = dict[str, Any]
Batch = list[Input]
_Loaded = tuple[Batch, Any]
"""A batch, with the columns of those of its inputs that have no error."""


class Predictor:
    """Gives each input its row. The batches are the same on any number of workers, and so are the results."""

    def __init__(
        self, trained: Trained, names: Sequence[str], keep: Sequence[str], top: int | None, stack: contextlib.ExitStack
    ) -> None:
        self._trained = trained
        self._top = top
        self._is_built_in = isinstance(trained.task, Classification | Regression | Seq2Seq)
        self._keys = input_keys(trained.task, trained.schema)
        self.reader = self._reader(names, keep, stack)

    def predictions(self, batch_size: int, workers: int) -> Generator[list[Prediction], None, None]:
        """On CPUs each worker decodes and predicts. With a GPU they only decode, and this process predicts."""
        batches = self._batches(batch_size)
        first = list(itertools.islice(batches, _BATCHES_WORTH_WORKERS))
        batches = itertools.chain(first, batches)
        # A fork must not fetch into the node's cache, whose locks other threads take.
        if workers == 1 or len(first) < _BATCHES_WORTH_WORKERS or isinstance(self.reader, TransformedReader):
            yield from (self._predict(self._load(batch)) for batch in batches)
            return
        on_cpu = self._trained.runtime.device.type == "cpu"
        work = (lambda batch: self._predict(self._load(batch))) if on_cpu else self._load
        with contextlib.closing(mapped_in_processes(work, workers, batches)) as results, _reporting_dead_workers():
            yield from results if on_cpu else map(self._predict, results)

    def _reader(self, names: Sequence[str], keep: Sequence[str], stack: contextlib.ExitStack) -> Reader:
        trained = self._trained
        match trained.schema, trained.config.data:
            case ImageSchema() as schema, settings:
                return ImageReader(names, schema, getattr(settings, "encoding", "utf-8"), keep)
            case TableSchema() as schema, TableSettings() as settings:
                keys = schema.inputs if self._is_built_in else list(map(str, self._keys))
                return TableReader(names, schema, keys, settings, keep)
            case TextsSchema() as schema, TextsSettings() as settings:
                return TextReader(names, schema, settings, keep)
        assert isinstance(trained.schema, DatasetSchema)
        if keep:
            raise InputError("--keep passes on a table's columns, and this run reads with its own code. Remove it.")
        if isinstance(trained.config.data, CustomDataSettings):
            return DatasetReader(names, trained.schema, trained.config.data)
        return TransformedReader(names, trained.schema, trained.config, stack)

    def _batches(self, size: int) -> Iterator[Batch]:
        """Rows of two files never share a batch, so a file's results do not depend on the others."""
        for _, inputs in itertools.groupby(
            self.reader.inputs(), lambda each: "row" in each.origin and each.origin["file"]
        ):
            while batch := list(itertools.islice(inputs, size)):
                yield batch

    def _load(self, batch: Batch) -> _Loaded:
        loaded = iter(self.reader.load([each for each in batch if not each.error]))
        batch = [each if each.error else next(loaded) for each in batch]
        contents = [each.content for each in batch if not each.error]
        columns = self.reader.collate(contents) if contents else None
        return [Input(each.origin, error=each.error) for each in batch], columns

    def _predict(self, loaded: _Loaded) -> list[Prediction]:
        batch, columns = loaded
        count = sum(not each.error for each in batch)
        results = iter(self._results(columns, count) if count else ())
        return [each.origin | ({"error": each.error} if each.error else next(results)) for each in batch]

    def _results(self, columns: Any, count: int) -> list[Prediction]:
        runtime = self._trained.runtime
        task: Any = self._trained.task
        reseed(runtime.device, self._trained.config.run.seed, "predict")
        with torch.no_grad(), runtime.autocast(), user_code_errors("The model"), _reporting_memory():
            if isinstance(task, Classification):
                return task.results(Slice(on_device(columns, runtime.device)), count, self._top)
            if self._is_built_in:
                return list(task.results(Slice(on_device(columns, runtime.device)), count))
            outputs = named_outputs(task.predict(Slice(self._own_inputs(columns))))
        if any(len(tensor) != count for tensor in outputs.values()):
            raise InputError(f"The task's predict must return a row for each input, and gave others for {count}.")
        names = [f"output_{name}" if name in ("file", "row", "error") else name or "output" for name in outputs]
        return [
            dict(zip(names, row, strict=True))
            for row in zip(*(each.tolist() for each in outputs.values()), strict=True)
        ]

    def _own_inputs(self, columns: Any) -> Mapping[Any, Any]:
        """Returns what the `predict` of a user's task gets, as in an exported model."""
        items = items_of(on_device(columns, self._trained.runtime.device))
        if isinstance(self._trained.schema, ImageSchema):
            return {"image": as_input(items["image"])}
        if missing := [key for key in self._keys if key not in items]:
            raise InputError(f"The task's predict takes {missing[0]!r}, which the samples lack. Set the task's inputs.")
        return {key: items[key] for key in self._keys or list(items)[:1]}


@contextlib.contextmanager
def _reporting_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise InputError("A batch does not fit in memory. Lower --batch-size.") from None


@contextlib.contextmanager
def _reporting_dead_workers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "DataLoader worker" not in str(error).partition("\n")[0]:  # torch gives this error no type.
            raise
        raise TrainingError("A worker was killed, perhaps for its memory. Lower --workers or --batch-size.") from None
