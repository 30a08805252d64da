"""Chooses the rows that `eval` scores: files as they are now, or else what the run prepared."""

import contextlib
import os
from collections.abc import Callable, Iterator

from raytrain.config.data import SPLITS, STORAGE_KEYS, CustomDataSettings
from raytrain.config.settings import differences
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.store import READER_VERSION, DataStore
from raytrain.engine.checkpoint.trained import Trained
from raytrain.errors import InputError
from raytrain.runs.attempts import DataOrigin
from raytrain.runs.folder import RunFolder, RunRecord
from raytrain.storage.location import Location
from raytrain.user_dataset.datasets import origins


@contextlib.contextmanager
def eval_data(
    run: RunFolder, trained: Trained, split: str, is_named: bool, note: Callable[[str], None]
) -> Iterator[Dataset]:
    """Yields a dataset that has the split. `is_named` says that the command names the split's files."""
    store = DataStore(trained.config, note)
    record = run.record()
    assert record is not None
    newest = run.attempts.newest()
    origin = newest[1].data if newest else None
    if is_named or _is_read_otherwise(trained, split):
        source = store.read(split, trained.schema)
    elif _names_its_own_files(run, record, trained, split) and _may_have_changed(store, record, origin, split):
        note(f"The run's files have been touched since it began, so data.{split} is read as it is now.")
        source = store.read(split, trained.schema)
    else:
        source = _prepared(run, record, origin, store)
    with source as dataset:
        if split not in dataset.splits:
            choices = " or ".join(dataset.splits)
            raise InputError(f"{run} has no {split} split. Choose --split {choices}, or name a file: data.test=FILE.")
        yield dataset


def _is_read_otherwise(trained: Trained, split: str) -> bool:
    """Returns whether an override says how to read the split, which the prepared data would ignore."""
    settings = trained.config.data
    changed = {key.split(".")[1] for key in differences(trained.stored, trained.config) if key.startswith("data.")}
    reading = sorted(changed - {*SPLITS, *STORAGE_KEYS, "pack"})
    if isinstance(settings, CustomDataSettings):  # Its samples are read now in any case. Only the index is kept.
        return bool(reading) and origins(settings).get(split) == split
    if reading and split not in settings.given():
        problem = f"cannot change the {split} rows that the run held out. Name a file too: data.test=FILE."
        raise trained.config.mistake(f"data.{reading[0]}", problem)
    return bool(reading)


def _names_its_own_files(run: RunFolder, record: RunRecord, trained: Trained, split: str) -> bool:
    """Returns whether the split's paths lead to the run's files. From another folder, a relative one may not."""
    names = trained.config.data.sources().get(split)
    if split == "train" or not names:  # The training rows are always those that were trained on.
        return False
    first_dir = trained.stored.run.dir
    is_at_home = record.folder == os.getcwd() or (_is_relative(first_dir) and Location.of(first_dir) == run.location)
    return is_at_home or not any(map(_is_relative, names))


def _is_relative(name: str) -> bool:
    return "://" not in name and not os.path.isabs(os.path.expanduser(name))


def _may_have_changed(store: DataStore, record: RunRecord, origin: DataOrigin | None, split: str) -> bool:
    if origin and origin.stamp and record.reader_version == READER_VERSION:
        with contextlib.suppress(InputError):
            return store.stamp() not in (origin.stamp, None)
    return store.was_written_since(record.created, [split])


@contextlib.contextmanager
def _prepared(run: RunFolder, record: RunRecord, origin: DataOrigin | None, store: DataStore) -> Iterator[Dataset]:
    """Yields the data that the run was trained on, and prepares it again if it is gone."""
    elsewhere = [Location(origin.location)] if origin else []
    found = store.find(record.fingerprint, *elsewhere)
    if found and not found.pieces:
        yield found
        return
    gone = f"The prepared data of {run} is not in {store.location}. Set data.dir to where it is now."
    if found:
        gone = f"The data of {run} is read in place, so its files must be as they were, or name others: data.test=FILE."
    with contextlib.ExitStack() as stack:
        try:
            dataset = stack.enter_context(store.staged()).dataset
        except InputError as error:
            raise InputError(f"{gone} It cannot be prepared again either: {error}") from None
        if dataset.fingerprint != record.fingerprint:
            raise InputError(f"{gone} It cannot be prepared again, because its files now give other rows.")
        yield dataset
