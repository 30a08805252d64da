"""Sends a run's journal to MLflow, in the background or all at once, and catches up after an outage."""

import contextlib
import shlex
import time
from collections.abc import Callable
from typing import Any

from raytrain.config.settings import TrackingSettings
from raytrain.errors import RaytrainError, StorageError
from raytrain.periodic import Periodic, ticks
from raytrain.runs.folder import RunFolder
from raytrain.runs.status import read_status
from raytrain.tracking.address import TrackingAddress
from raytrain.tracking.mlflow_failures import DeletedError, explain
from raytrain.tracking.mlflow_run import MlflowRun

_POLL_SECONDS = 5
_STARTUP_POLL_SECONDS = 1
_RETRY_SECONDS = 10
_TAG_SECONDS = 10
_CLOSE_TIMEOUT_SECONDS = 60
_LAST_TRIES_SECONDS = 10
_END_TIMEOUT_SECONDS = 15


class MlflowSync:
    """Sends a running launch's journal to MLflow from a thread. A failure only warns, and is retried."""

    def __init__(
        self,
        address: TrackingAddress,
        run: RunFolder,
        settings: TrackingSettings,
        launch: str,
        warn: Callable[[str], None],
    ) -> None:
        self._address = address
        self._folder = run
        self._settings = settings
        self._launch = launch
        self._warn = warn
        self._run: MlflowRun | None = None
        self._unended: MlflowRun | None = None
        """The run that MLflow shows as running because of this launch. It outlives a failed connection."""
        self._warned: set[str] = set()
        self._next_send = 0.0
        self._next_tags = 0.0
        self._view: str | None = None
        self._thread = Periodic("mlflow", _STARTUP_POLL_SECONDS, self._poll, self._send_rest).start()

    def close(self) -> str | None:
        """Sends the rest, within a time limit. Returns how to view the run, if it all arrived."""
        if not self._thread.close(_CLOSE_TIMEOUT_SECONDS):
            self._warn_once("slow", f"MLflow at {self._address} is too slow to wait for.")
        if self._unended:  # A server that takes no more metrics may still take the status.
            Periodic("mlflow-end", 0, lambda: None, self._try_end).start().close(_END_TIMEOUT_SECONDS)
        if self._unended:
            command = shlex.join(["raytrain", "sync", str(self._folder)])
            self._warn(f"MLflow at {self._address} still shows this run as RUNNING. Run `{command}` to end it there.")
        self._warn = lambda _: None  # The command has ended, and a thread that has not is left to itself.
        return self._view

    def _poll(self) -> None:
        if time.monotonic() >= self._next_send:
            self._try_send(final=False)

    def _send_rest(self) -> None:
        """Tries again only while a run is left to end, so that a server that never answered costs one try."""
        for _ in ticks(1, _LAST_TRIES_SECONDS):
            self._try_send(final=True)
            if not self._unended:
                return

    def _try_end(self) -> None:
        with contextlib.suppress(Exception):  # The delivery has warned of the cause.
            try:
                state = self._final_state()
            except StorageError:
                state = "failed"
            self._end(state)

    def _final_state(self) -> str | None:
        """How the run has ended, or None if another command trains it, and will say so itself."""
        attempts = self._folder.attempts
        newest = attempts.newest()
        if newest is None:
            return "failed"
        attempt, record = newest
        state = attempt.state()
        is_anothers = state == "running" and record.launch != self._launch
        return None if is_anothers or attempts.is_superseded(self._launch) else state

    def _end(self, state: str | None) -> None:
        if state and (run := self._unended):
            run.end(state)
        self._unended = None

    def _try_send(self, final: bool) -> None:
        try:
            self._send(final)
            if self._run:
                self._next_send = time.monotonic() + _POLL_SECONDS
        except StorageError:
            self._run = None  # Training reports a fault of the run folder.
        except Exception as error:  # Whatever MLflow or its database raises, training goes on.
            self._run = None  # A new connection asks the server what it has, and reads the journal again.
            self._next_send = time.monotonic() + _RETRY_SECONDS
            is_deleted = isinstance(error, DeletedError)
            if is_deleted:
                self._unended = None
            topic = str(error) if is_deleted else "metrics"
            self._warn_once(topic, f"Cannot log to MLflow at {self._address}: {explain(error)}")

    def _send(self, final: bool) -> None:
        attempts = self._folder.attempts
        if self._run is None:
            # MLflow takes seconds of a core to import and to make its tables, so the workers start first.
            newest = attempts.newest()
            if newest is None or not (final or newest[1].launch == self._launch):
                return
        if attempts.is_superseded(self._launch):
            self._unended = None
            return
        if self._run is None:
            self._run = self._unended = MlflowRun(self._address, self._folder, self._settings)
            self._run.begin()
        self._run.log_metrics()
        if final or time.monotonic() > self._next_tags:
            self._run.update_tags()
            self._next_tags = time.monotonic() + _TAG_SECONDS
        try:
            self._run.log_samples()
        except StorageError:
            raise
        except Exception as error:  # An artifact store that refuses must not hold up the metrics.
            self._warn_once("samples", f"Cannot upload samples to MLflow at {self._address}: {explain(error)}")
        if final:
            self._end(self._final_state())
            self._view = self._run.view

    def _warn_once(self, topic: str, problem: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._warn(f"{problem} The run folder keeps everything, and `raytrain sync` sends what stays missing.")


def sync_run(address: TrackingAddress, folder: RunFolder, settings: TrackingSettings) -> dict[str, Any]:
    """Sends all that the server lacks, however long that takes, and says what it sent."""
    try:
        run = MlflowRun(address, folder, settings)
        state = read_status(folder).state
        newest = folder.attempts.newest()
        outcome = newest[0].outcome() if newest else None
        try:
            run.begin()
            metrics_sent = run.log_metrics()
            run.update_tags()
        finally:
            if state != "running":
                run.end(state, outcome.time if outcome else None)
        samples_sent = run.log_samples()
    except RaytrainError:
        raise
    except Exception as error:
        raise RaytrainError(f"Cannot log to MLflow at {address}: {explain(error, 'Run this again later.')}") from None
    return {"mlflow_run_id": run.id, "metrics_sent": metrics_sent, "samples_sent": samples_sent, "view": run.view}
