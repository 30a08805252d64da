"""Sends a run's journal to MLflow, in the background or all at once, and catches up after an outage."""

import time
from collections.abc import Callable
from typing import Any

from raytrain.config.settings import TrackingSettings
from raytrain.errors import RaytrainError, StorageError
from raytrain.periodic import Periodic
from raytrain.runs.folder import RunFolder
from raytrain.runs.status import read_status
from raytrain.tracking.address import TrackingAddress
from raytrain.tracking.mlflow_run import MlflowRun

_POLL_SECONDS = 5
_STARTUP_POLL_SECONDS = 1
_RETRY_SECONDS = 10
_TAG_SECONDS = 10
_CLOSE_TIMEOUT_SECONDS = 60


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
        self._warned: set[str] = set()
        self._next_send = 0.0
        self._next_tags = 0.0
        self._view: str | None = None
        self._thread = Periodic("mlflow", _STARTUP_POLL_SECONDS, self._poll, lambda: self._try_send(final=True)).start()

    def close(self) -> str | None:
        """Sends the rest, within a time limit. Returns how to view the run, if it all arrived."""
        if not self._thread.close(_CLOSE_TIMEOUT_SECONDS):
            self._warn_once("slow", f"MLflow at {self._address} is too slow to wait for.")
            self._warn = lambda _: None  # The command has ended, and the thread is left to itself.
        return self._view

    def _poll(self) -> None:
        if time.monotonic() >= self._next_send:
            self._try_send(final=False)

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
            self._warn_once("metrics", f"Cannot log to MLflow at {self._address}: {_reason(error)}")

    def _send(self, final: bool) -> None:
        attempts = self._folder.attempts
        if self._run is None:
            # MLflow takes seconds of a core to import and to make its tables, so the workers start first.
            newest = attempts.newest()
            if newest is None or not (final or newest[1].launch == self._launch):
                return
            if attempts.is_superseded(self._launch):
                return
            self._run = MlflowRun(self._address, self._folder, self._settings)
        if attempts.is_superseded(self._launch):
            return
        self._run.log_metrics()
        if final or time.monotonic() > self._next_tags:
            self._run.update_tags()
            self._next_tags = time.monotonic() + _TAG_SECONDS
        try:
            self._run.log_samples()
        except StorageError:
            raise
        except Exception as error:  # An artifact store that refuses must not hold up the metrics.
            self._warn_once("samples", f"Cannot upload samples to MLflow at {self._address}: {_reason(error)}")
        if final and (newest := attempts.newest()):
            attempt, record = newest
            state = attempt.state()
            if state != "running" or record.launch == self._launch:
                self._run.end(state)
            self._view = self._run.view

    def _warn_once(self, topic: str, problem: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._warn(f"{problem} The run folder keeps everything, and `raytrain sync` sends what stays missing.")


def sync_run(address: TrackingAddress, folder: RunFolder, settings: TrackingSettings) -> dict[str, Any]:
    """Sends all that the server lacks, however long that takes, and says what it sent."""
    try:
        run = MlflowRun(address, folder, settings)
        metrics_sent = run.log_metrics()
        run.update_tags()
        state = read_status(folder).state
        if state != "running":
            run.end(state)
        samples_sent = run.log_samples()
    except RaytrainError:
        raise
    except Exception as error:
        raise RaytrainError(f"Cannot log to MLflow at {address}: {_reason(error)} Run this again later.") from None
    return {"mlflow_run_id": run.id, "metrics_sent": metrics_sent, "samples_sent": samples_sent, "view": run.view}


def _reason(error: Exception) -> str:
    """Shortens an error of MLflow's to a sentence. MLflow has one class for them all, so only the text tells."""
    text = " ".join(str(error).split())
    if "Host header" in text:
        return "it refuses this host name. Add the name to the server's --allowed-hosts."
    if "Connection" in text or "timeout" in text.lower():
        return "it does not answer."
    return f"{text[:300].rstrip('.')}."
