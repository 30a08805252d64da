"""Adds the figures of `raytrain eval` to the run's journal, and sends them to the run's MLflow."""

import os
import socket
from collections.abc import Mapping, Sequence

from raytrain.api.watching import tracking_settings
from raytrain.config.parsing import Origins, Override, parse_overrides
from raytrain.errors import InputError, RaytrainError, StorageError
from raytrain.runs.evaluations import record_evaluation
from raytrain.runs.folder import RunFolder
from raytrain.runs.journal import Entry
from raytrain.tracking.mlflow_sync import sync_run
from raytrain.tracking.terminal import Terminal


def keep_evaluation(
    run: RunFolder, entry: Entry, samples: Mapping[str, bytes], overrides: Sequence[Override], trust: bool
) -> None:
    """A failure only warns, since the caller still has the figures."""
    terminal = Terminal()
    try:
        name = record_evaluation(run, entry, samples)
    except StorageError as error:
        terminal.warn(f"{error} So these figures are not in the run's journal.")
        return
    tracking = parse_overrides(overrides, Origins()).get("tracking")
    try:
        sent = _send(run, [{"tracking": tracking}] if tracking else [], trust, terminal)
    except RaytrainError as error:
        terminal.warn(f"{error} `raytrain sync {run}` sends them later.")
        sent = False
    terminal.note(f"Kept as {name} in the run's journal{' and in MLflow' if sent else ''}.")
    for file in samples:
        terminal.note(f"The curve is in {run}/samples/step-{entry.step:08d}-{name}-{file}.")


def _send(run: RunFolder, overrides: list[Override], trust: bool, terminal: Terminal) -> bool:
    newest = run.attempts.newest()
    if not newest or newest[0].state() == "running":  # Its driver sends them.
        return False
    record = newest[1]
    if (record.config["tracking"]["uri"] or "").lower() == "none" and not overrides:
        return False
    try:
        address, settings = tracking_settings(run, overrides)
    except InputError:  # Tracking is off, or its address was not stored whole.
        return False
    if address.database and not overrides and not address.database.exists():
        terminal.note(f"There is no {address.database}. `raytrain sync` sends these figures to the run's MLflow.")
        return False
    # This machine's credentials for MLflow would go to whichever server a stranger's folder names.
    is_own = record.driver.machine.partition(" ")[0] == socket.gethostname()
    is_chosen = any("uri" in each["tracking"] for each in overrides if isinstance(each, Mapping))
    if not (trust or is_own or is_chosen or address.database or address.uri == os.environ.get("MLFLOW_TRACKING_URI")):
        terminal.note(f"The run was trained elsewhere. `raytrain sync {run}` sends these figures to {address}.")
        return False
    sync_run(address, run, settings)
    return True
