"""`status`, `stop`, `verify` and `sync`, which work from any machine that reaches the run folder."""

import os
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

from raytrain.config.checking import check, check_stored
from raytrain.config.environment import variables_in
from raytrain.config.parsing import Origins, Override, parse_overrides
from raytrain.config.section import merge
from raytrain.config.settings import Config, TrackingSettings
from raytrain.errors import InputError
from raytrain.launch.stopping import stop_run
from raytrain.periodic import ticks
from raytrain.redaction import is_masked, redact_settings
from raytrain.runs.attempts import Attempt, AttemptRecord
from raytrain.runs.folder import RunFolder
from raytrain.runs.journal import JournalReader
from raytrain.runs.status import Status, read_status
from raytrain.runs.sweeps import SweepFolder
from raytrain.runs.verifying import verify_run
from raytrain.storage.location import Location
from raytrain.storage.retries import RETRY_POLICY
from raytrain.tracking.address import TrackingAddress
from raytrain.tracking.mlflow_sweep import sync_sweep
from raytrain.tracking.mlflow_sync import sync_run
from raytrain.tracking.terminal import Terminal

_OUTAGE_SECONDS = 600
# After an outage, the first heartbeat may land later than a follower's first read.
_LOST_SECONDS = 10


def status(run: str | os.PathLike[str], follow: bool = False) -> Status:
    """Returns where a run stands. With `follow`, shows its progress first, until it is no longer running."""
    folder = RunFolder.open(run)
    current = read_status(folder)
    return _follow(folder, current) if follow and current.state == "running" else current


def _follow(folder: RunFolder, current: Status) -> Status:
    terminal = Terminal()
    journal = JournalReader(folder, max(1, current.attempts))
    shown_waiting = None
    running_at = time.monotonic()
    with terminal.live(), RETRY_POLICY.retrying_for(_OUTAGE_SECONDS):
        # Of what has happened so far, only the last training step is shown.
        if steps := deque((entry for entry in journal.new_entries() if "train/lr" in entry.metrics), maxlen=1):
            terminal.show(steps[0])
        for _ in ticks(0.5 if folder.location.is_local else 2):
            was_running = current.state == "running"
            current = read_status(folder)
            if was_running:
                running_at = time.monotonic()  # After the read, which may have waited out an outage.
            for entry in journal.new_entries():
                terminal.show(entry, restarts=True)
            may_be_running = current.state == "lost" and time.monotonic() - running_at < _LOST_SECONDS
            if current.state != "running" and not may_be_running:
                break
            if current.waiting and current.waiting != shown_waiting:
                terminal.waiting(current.waiting)
            shown_waiting = current.waiting
    return current


def stop(run: str | os.PathLike[str], address: str | None = None) -> Status:
    """Asks a run to save and stop, and waits until it has. One that has finished or stopped is left so.

    A pending job is looked for at `address`, which is by default the dashboard that this machine sent the run to.
    """
    return stop_run(RunFolder(Location.of(run)), address, Terminal().note)


def verify(run: str | os.PathLike[str]) -> dict[str, Any]:
    """Checks every file of every checkpoint. `sound` is False if any is damaged."""
    return verify_run(RunFolder.open(run))


def sync(run: str | os.PathLike[str], *overrides: Override) -> dict[str, Any]:
    """Sends MLflow whatever it lacks of a run or a sweep. Overrides such as "tracking.uri=..." name another server."""
    if sweep := SweepFolder.find(run):
        return _sync_sweep(sweep, overrides)
    folder = RunFolder.open(run)
    address, settings = tracking_settings(folder, overrides)
    attempt, record = _newest_attempt(folder)
    if attempt.state() == "running" and record.config["tracking"]["uri"] == settings.uri:
        raise InputError(f"{folder} is running, and its driver sends to MLflow by itself. Sync it after it has ended.")
    return {"run": str(folder), **sync_run(address, folder, settings)}


def _sync_sweep(folder: SweepFolder, overrides: tuple[Override, ...]) -> dict[str, Any]:
    record = folder.record()
    assert record is not None
    address, settings = _tracking_in(record.config, folder, overrides)
    view = sync_sweep(address, folder, settings)
    runs = [run for run in map(folder.run_of, record.trials) if run.attempts.newest()]
    ended = [run for run in runs if read_status(run).state != "running"]
    sent = [sync_run(address, run, settings.model_copy(update={"name": None})) for run in ended]
    return {
        "run": str(folder),
        "trials": len(sent),
        "metrics_sent": sum(each["metrics_sent"] for each in sent),
        "view": view,
    }


def sweep_status(name: str | os.PathLike[str]) -> dict[str, Any] | None:
    """Returns what `raytrain.sweep` would, for the sweep in this folder as it stands, or None if it holds none."""
    folder = SweepFolder(Location.of(name))
    if (record := folder.record()) is None:
        return None
    from raytrain.sweeps.report import sweep_report

    return sweep_report(folder, record)


def tracking_settings(folder: RunFolder, overrides: Iterable[Override]) -> tuple[TrackingAddress, TrackingSettings]:
    """Returns where and how the run has logged, with the overrides applied."""
    return _tracking_in(_newest_attempt(folder)[1].config, folder, overrides)


def _tracking_in(
    values: dict[str, Any], folder: object, overrides: Iterable[Override]
) -> tuple[TrackingAddress, TrackingSettings]:
    origins = Origins()
    changes = parse_overrides(overrides, origins)
    if other := changes.keys() - {"tracking"}:
        raise InputError(f"This command takes only tracking settings, and {min(other)} is not one. Remove it.")
    stored = check_stored(values, folder).values()
    own_uri = redact_settings(stored["tracking"]["uri"] or "")
    # A password is never stored, and a stranger's folder must not send this machine's variables anywhere.
    is_partial = is_masked(own_uri) or bool(variables_in(own_uri))
    if is_partial or own_uri.lower() == "none":
        stored["tracking"]["uri"] = None
    config = check(merge(Config, stored, changes), origins)
    if is_partial and not config.tracking.uri and not os.environ.get("MLFLOW_TRACKING_URI"):
        raise InputError(f"{folder} logged to {own_uri}. Give that address again, whole, as tracking.uri=...")
    if (address := TrackingAddress.of(config)) is None:
        raise InputError("Tracking is off. Name an MLflow server, as in tracking.uri=http://HOST:5000.")
    return address, config.tracking


def _newest_attempt(folder: RunFolder) -> tuple[Attempt, AttemptRecord]:
    if (newest := folder.attempts.newest()) is None:
        raise InputError(f"{folder} has not trained yet, so there is nothing to send. Train it first.")
    return newest
