"""The data of a new run, or of one that resumes."""

import contextlib
from collections.abc import Iterator

from raytrain.config.data import SPLITS
from raytrain.config.settings import Config
from raytrain.data.store import DataStore, Prepared
from raytrain.errors import InputError
from raytrain.launch.changes import NEW_RUN, describe, differences
from raytrain.launch.history import History
from raytrain.runs.folder import RunFolder
from raytrain.storage.location import Location
from raytrain.tracking.terminal import Terminal


@contextlib.contextmanager
def run_data(
    config: Config, run: RunFolder, history: History | None, store: DataStore, terminal: Terminal
) -> Iterator[Prepared]:
    """A resume opens the data that it recorded, and needs the sources only if that is gone."""
    changes = differences(history.config, config) if history else {}
    renamed = {key: pair for key, pair in changes.items() if key.removeprefix("data.") in SPLITS}
    if history and not renamed:
        origin = history.last.data if history.last else None
        elsewhere = [Location(origin.location)] if origin else []
        if dataset := store.find(history.record.fingerprint, *elsewhere):
            stamp, changed = _current_stamp(config, origin.stamp if origin else None, dataset.fingerprint)
            if changed:
                terminal.warn(f"The data files {changed} since {run} started. It goes on with the data as it was.")
            yield Prepared(dataset, stamp)
            return
    with store.staged() as data:
        if history and data.dataset.fingerprint != history.record.fingerprint:
            cause = describe(run, renamed) or f"The files in data.train, valid or test have changed since {run} began."
            raise InputError(f"{cause} The data is not the same. {NEW_RUN}")
        yield data


def _current_stamp(config: Config, known: str | None, fingerprint: str) -> tuple[str | None, str | None]:
    """The stamp to record, and what has become of the sources. Remote ones may be out of reach by now."""
    if not all(Location.of(name).is_local for listed in config.data.sources().values() for name in listed):
        return known, None
    store = DataStore(config, lambda _: None)
    try:
        if store.stamp() == known:
            return known, None
        if store.is_large():  # Reading it all again to be sure would hold up the resume.
            return known, "have been changed, copied or touched"
    except InputError:
        return known, None
    # Files that were only copied or touched have a new stamp and the old content.
    with contextlib.suppress(InputError), store.staged() as current:
        if current.dataset.fingerprint == fingerprint:
            return current.stamp, None
    return known, "have changed"
