"""Scoring a checkpoint."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from raytrain.config.parsing import Override
from raytrain.data.batches import LaneSizes
from raytrain.data.dataset import Split
from raytrain.data.store import DataStore
from raytrain.engine.evaluation import Evaluator
from raytrain.engine.group import Group
from raytrain.engine.trained import Trained, open_trained
from raytrain.errors import InputError
from raytrain.runs.folder import RunFolder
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
    trained = open_trained(folder, checkpoint, [{"eval.max_batches": None}, *overrides], trust, terminal.warn)
    config = trained.config
    split = split or _default_split(trained)
    newest = folder.attempts.newest()
    slice_size = config.train.micro_batch_size or (newest[1].slice_size if newest else config.train.batch_size)
    sizes = LaneSizes(config.train.batch_size, slice_size, config.eval.max_batches)
    with _split(folder, trained, split, terminal) as rows, trained.runtime.applied():
        group = Group(trained.runtime.device, alone=True)
        scores = Evaluator(trained.task, trained.runtime, group, config.run.seed).score(trained.task.lanes(rows, sizes))
    return {"split": split, "step": trained.step, **scores.metrics}


def _default_split(trained: Trained) -> str:
    names, stored = trained.config.data.sources(), trained.stored.data.sources()
    overridden = [split for split in ("test", "valid", "train") if split in names and names[split] != stored.get(split)]
    return overridden[0] if overridden else "test" if "test" in names else "valid"


@contextlib.contextmanager
def _split(run: RunFolder, trained: Trained, split: str, terminal: Terminal) -> Iterator[Split]:
    store = DataStore(trained.config, terminal.note)
    names = trained.config.data.sources().get(split)
    if names and names != trained.stored.data.sources().get(split):
        with store.read({split: names}, trained.schema) as other:
            yield other.splits[split]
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
        yield dataset.splits[split]
