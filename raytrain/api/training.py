"""Trains a run, and prepares its data."""

import functools
from typing import Any

from raytrain.config.importing import code_of
from raytrain.config.loading import ConfigSource, load_config
from raytrain.config.parsing import Override
from raytrain.errors import StorageError
from raytrain.runs.folder import RunFolder
from raytrain.runs.status import Status
from raytrain.storage.location import Location
from raytrain.tracking.terminal import Terminal
from raytrain.user_code.importer import importable


def train(
    config: ConfigSource, *overrides: Override, fresh: bool = False, allow_change: bool = False, quiet: bool = False
) -> Status:
    """Trains a run to its end, or resumes it.

    `config` is a path, a shipped config's name or a mapping. An override is "key=value", or a mapping such as
    {"optimizer.lr": 0.1}. Ctrl-C and SIGTERM save, and then raise `Interrupted`.
    """
    settings = load_config(config, overrides)
    from raytrain.launch.driver import drive, is_first_rank

    terminal = Terminal(quiet or not is_first_rank())
    status = drive(settings, fresh, allow_change, terminal)
    if is_first_rank():
        _abort_dead_uploads(RunFolder(Location.of(settings.run.dir)), terminal)
    return status


def _abort_dead_uploads(run: RunFolder, terminal: Terminal) -> None:
    """Aborts what killed workers were uploading. What began after the last attempt's end may be a new command's."""
    try:
        for attempt in run.attempts.all()[-1:]:
            run.location.abort_uploads(before=attempt.location / "outcome.json")
    except StorageError as error:
        terminal.warn(f"{error} The run is not affected, but the parts that a killed worker sent may be billed.")


def prepare(config: ConfigSource, *overrides: Override, quiet: bool = False) -> dict[str, Any]:
    """Turns the config's data files into shards, unless that has been done, and describes them."""
    settings = load_config(config, overrides)
    from raytrain.data.prepared.store import DataStore
    from raytrain.launch.on_ray.preparing import parallel_map
    from raytrain.launch.outputs import with_persistent_output

    note = Terminal(quiet).note
    settings = with_persistent_output(settings, note, needs_run=False)
    store = DataStore(settings, note, functools.partial(parallel_map, settings, note))
    with importable(code_of(settings), settings.folders), store.staged() as prepared:
        return store.publish(prepared).dataset.summary()
