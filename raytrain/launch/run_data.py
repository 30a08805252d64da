"""The data of a new run, or of one that resumes."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from raytrain.config.comparing import differences
from raytrain.config.data import SPLITS
from raytrain.config.section import Custom
from raytrain.config.settings import Config
from raytrain.data.files.sources import WEB
from raytrain.data.prepared.store import READER_VERSION, DataStore, Prepared
from raytrain.errors import InputError, StorageError
from raytrain.launch.changes import NEW_RUN, describe, ways_on
from raytrain.launch.resume import History
from raytrain.runs.folder import RunFolder
from raytrain.storage.location import Location
from raytrain.tracking.terminal import Terminal


@dataclass(frozen=True)
class _Sources:
    """What has become of a run's source files."""

    stamp: str | None
    """The newest that is known to stand for the run's data."""
    change: str | None = None


@contextlib.contextmanager
def run_data(
    config: Config, run: RunFolder, history: History | None, store: DataStore, terminal: Terminal
) -> Iterator[Prepared]:
    """An interrupted run goes on with the data that it began on. A finished one stands only for unchanged files."""
    changes = differences(history.config, config) if history else {}
    renamed = {key: pair for key, pair in changes.items() if key.removeprefix("data.") in SPLITS}
    if history and not renamed:
        elsewhere = [Location(history.last.data.location)] if history.last else []
        if dataset := store.find(history.record.fingerprint, *elsewhere):
            sources = _examine(config, history, store, terminal)
            if sources.change and history.has_ended:
                raise InputError(f"{run} has finished, and its data files {sources.change}. {ways_on(run)}")
            if sources.change:
                terminal.warn(f"The data files {sources.change}. {run} goes on with the data that it began on.")
            yield Prepared(dataset, sources.stamp)
            return
    with store.staged() as data:
        if history and data.dataset.fingerprint != history.record.fingerprint:
            raise InputError(f"{describe(run, renamed) or _lost(run, store)} The data is not the same. {NEW_RUN}")
        yield data


def _examine(config: Config, history: History, store: DataStore, terminal: Terminal) -> _Sources:
    """Sources that are gone are no change: a run may have moved without them. Nothing slow holds up a resume."""
    known = history.last.data.stamp if history.last else None
    names = [name for listed in config.data.sources().values() for name in listed]
    if not history.has_ended and (isinstance(config.data, Custom) or any(name.startswith(WEB) for name in names)):
        return _Sources(known)
    try:
        if known and store.stamp() == known:
            return _Sources(known)
        if history.has_ended or not store.is_large():
            # Files that were only copied or touched have a new stamp and the old content.
            with store.staged() as current:
                if current.dataset.fingerprint == history.record.fingerprint:
                    return _Sources(current.stamp)
            if history.record.reader_version == READER_VERSION:
                return _Sources(known, "have changed")
    except StorageError as error:
        terminal.warn(f"The data files cannot be checked, so the run keeps the data that it began on. {error}")
        return _Sources(known)
    except InputError:
        pass
    # The rows cannot be compared, or another release read them. That leaves the files' times.
    return _Sources(known, "have been changed or copied" if store.was_written_since(history.record.created) else None)


def _lost(run: RunFolder, store: DataStore) -> str:
    return f"The prepared data of {run} is not in {store.location} (data.dir), and its files now give other rows."
