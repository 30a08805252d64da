"""Trains a run, and prepares its data."""

import contextlib
import functools
from typing import Any

from raytrain.api.stored_run import first_folder, settings_of, stored_run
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
    config: ConfigSource,
    *overrides: Override,
    fresh: bool = False,
    allow_change: bool = False,
    trust: bool = False,
    quiet: bool = False,
) -> Status:
    """Trains a run to its end, or resumes it.

    `config` is a path, a shipped config's name, a mapping, or a run folder, whose code runs only with `trust`. An
    override is "key=value", or a mapping such as {"optimizer.lr": 0.1}. Ctrl-C and SIGTERM save, and then raise
    `Interrupted`.
    """
    settings = settings_of(config, overrides, trust) if stored_run(config) else load_config(config, overrides)
    from raytrain.launch.driver import drive, is_first_rank

    terminal = Terminal(quiet or not is_first_rank())
    run = RunFolder(Location.of(settings.run.dir))
    with contextlib.ExitStack() as undo:
        if folder := first_folder(config, settings, overrides):
            terminal.note(f"Working in {folder}, where the paths of the run's data start.")
            settings = settings.model_copy(update={"run": settings.run.model_copy(update={"dir": run.location.url})})
            undo.enter_context(contextlib.chdir(folder))
        status = drive(settings, fresh, allow_change, terminal)
    if is_first_rank():
        _abort_dead_uploads(run, terminal)
    return status.model_copy(update={"run": str(run)})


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
