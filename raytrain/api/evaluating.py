"""Scoring a checkpoint."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from raytrain.config.parsing import Override
from raytrain.data.batches import LaneSizes
from raytrain.data.dataset import Dataset
from raytrain.data.store import DataStore
from raytrain.engine.evaluation import Evaluator, Trial
from raytrain.engine.group import Group
from raytrain.engine.trained import Trained, open_trained
from raytrain.errors import InputError
from raytrain.launch.failures import WorkerFailure
from raytrain.runs.folder import RunFolder
from raytrain.samples.loading import loaders_for
from raytrain.storage.location import Location
from raytrain.tracking.terminal import Terminal


def evaluate(
    run: str | os.PathLike[str],
    *overrides: Override,
    split: str | None = None,
    checkpoint: str | int = "best",
    trust: bool = False,
) -> dict[str, Any]:
    """Scores a whole split in this process: `test` if the run has one, and else `valid`.

    An override such as "data.test=other.txt" scores other files, read as the run's own were.
    """
    folder, terminal = RunFolder.open(run), Terminal()
    with open_trained(
        folder, checkpoint, [{"eval.max_batches": None}, *overrides], trust, terminal.warn, with_data=True
    ) as trained:
        config, progress, newest = trained.config, trained.progress, folder.attempts.newest()
        split = split or _default_split(trained)
        slice_size = config.train.micro_batch_size or (newest[1].slice_size if newest else config.train.batch_size)
        sizes = LaneSizes(config.train.batch_size, slice_size, config.eval.max_batches)
        with _data(folder, trained, split, terminal) as dataset, trained.runtime.applied():
            trial = Trial(
                split, trained.task.lanes(dataset.splits[split], sizes), loaders_for(config, dataset, [split])[split]
            )
            evaluator = Evaluator(
                trained.task, trained.runtime, Group(trained.runtime.device, alone=True), config.run.seed
            )
            try:
                return {
                    "split": split,
                    "step": progress.step,
                    **evaluator.score(trial, progress.step, progress.epochs_done).metrics,
                }
            except Exception as error:
                raise WorkerFailure.of(error, "The evaluation").as_error() from error


def _default_split(trained: Trained) -> str:
    names, stored = trained.config.data.given(), trained.stored.data.given()
    overridden = [split for split in ("test", "valid", "train") if split in names and names[split] != stored.get(split)]
    return overridden[0] if overridden else "test" if "test" in names else "valid"


@contextlib.contextmanager
def _data(run: RunFolder, trained: Trained, split: str, terminal: Terminal) -> Iterator[Dataset]:
    store = DataStore(trained.config, terminal.note)
    if trained.config.data.given().get(split) not in (None, trained.stored.data.given().get(split)):
        with store.read(split, trained.schema) as other:
            yield other
        return
    record, newest = run.record(), run.attempts.newest()
    assert record is not None
    with contextlib.ExitStack() as stack:
        dataset = store.find(record.fingerprint, *([Location(newest[1].data.location)] if newest else []))
        if dataset is None:
            gone = f"The prepared data of {run} is not in {store.location}. Set data.dir to where it is now."
            try:
                dataset = stack.enter_context(store.staged()).dataset
            except InputError as error:
                raise InputError(f"{gone} It cannot be prepared again either: {error}") from None
            if dataset.fingerprint != record.fingerprint:
                raise InputError(f"{gone} It cannot be prepared again, because its files have changed.")
        if split not in dataset.splits:
            choices = " or ".join(dataset.splits)
            raise InputError(f"{run} has no {split} split. Choose --split {choices}, or name a file: data.test=FILE.")
        yield dataset
