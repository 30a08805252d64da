"""Delivers the journal to MLflow, and outlasts its outages."""

import time
from collections.abc import Callable
from itertools import islice
from typing import Any

from raytrain.config.settings import TrackingSettings
from raytrain.errors import RaytrainError, StorageError
from raytrain.runs.folder import RunFolder
from raytrain.runs.journal import JournalReader
from raytrain.runs.status import read_status
from raytrain.tracking.address import TrackingAddress
from raytrain.tracking.following import Follower
from raytrain.tracking.mlflow_run import MlflowRun, connect

_POLL_SECONDS = 5
_POLL_SECONDS_AT_FIRST = 1
_RETRY_SECONDS = 10
_LAST_SECONDS = 60
_ENTRIES_AT_ONCE = 2000


class Delivery:
    def __init__(
        self,
        address: TrackingAddress,
        run: RunFolder,
        settings: TrackingSettings,
        launch: str,
        warn: Callable[[str], None],
    ) -> None:
        self._address, self._folder, self._settings, self._launch, self._warn = address, run, settings, launch, warn
        self._session: tuple[MlflowRun, JournalReader] | None = None
        self._samples: list[str] = []
        self._warned: set[str] = set()
        self._next_try = self._next_description = 0.0
        self._view: str | None = None
        self._follower = Follower(self._catch_up, _POLL_SECONDS_AT_FIRST)

    def close(self) -> str | None:
        """Sends the rest, within a time limit. Returns how to view the run, if it all arrived."""
        if not self._follower.close(_LAST_SECONDS):
            self._warn_once("slow", f"MLflow at {self._address} is too slow to wait for.")
            self._warn = lambda _: None  # The command has ended, and the thread is left to itself.
        return self._view

    def _catch_up(self, last: bool) -> None:
        if not last and time.monotonic() < self._next_try:
            return
        try:
            self._deliver(last)
            if self._session:
                self._next_try = time.monotonic() + _POLL_SECONDS
        except StorageError:
            self._session = None  # Training reports a fault of the run folder.
        except Exception as error:  # Whatever MLflow or its database raises, training goes on.
            # A new session asks the server what it has, and reads the journal again.
            self._session, self._next_try = None, time.monotonic() + _RETRY_SECONDS
            self._warn_once("metrics", f"Cannot log to MLflow at {self._address}: {_reason(error)}")

    def _deliver(self, last: bool) -> None:
        if self._session is None:
            # MLflow takes seconds of a core to import and to make its tables. The workers start first.
            newest = self._folder.attempts.newest()
            if newest is None or not (last or newest[1].launch == self._launch):
                return
            if not self._folder.attempts.is_superseded(self._launch):
                run = MlflowRun(connect(self._address), self._address, self._folder, self._settings)
                self._session, self._samples = (run, JournalReader(self._folder)), []
        if self._session is None or self._folder.attempts.is_superseded(self._launch):
            return
        run, journal = self._session
        _send_metrics(run, journal, self._samples)
        if last or time.monotonic() > self._next_description:
            run.describe()
            self._next_description = time.monotonic() + _RETRY_SECONDS
        self._send_samples(run)
        if last and (newest := self._folder.attempts.newest()):
            state = newest[0].state()
            if state != "running" or newest[1].launch == self._launch:
                run.end(state)
            self._view = self._address.how_to_view(run.experiment_id, run.id)

    def _send_samples(self, run: MlflowRun) -> None:
        """An artifact store that refuses must not hold up the metrics."""
        try:
            while self._samples:
                run.send_sample(self._samples[0])
                del self._samples[0]
        except StorageError:
            raise
        except Exception as error:
            self._warn_once("samples", f"Cannot upload samples to MLflow at {self._address}: {_reason(error)}")

    def _warn_once(self, topic: str, problem: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._warn(f"{problem} The run folder keeps everything, and `raytrain sync` sends what stays missing.")


def deliver_all(address: TrackingAddress, folder: RunFolder, settings: TrackingSettings) -> dict[str, Any]:
    """Sends all that the server lacks, however long that takes, and says what it sent."""
    samples: list[str] = []
    try:
        run = MlflowRun(connect(address), address, folder, settings)
        _send_metrics(run, JournalReader(folder), samples)
        run.describe()
        if (state := read_status(folder).state) != "running":
            run.end(state)
        sent = sum(map(run.send_sample, samples))
    except RaytrainError:
        raise
    except Exception as error:
        raise RaytrainError(f"Cannot log to MLflow at {address}: {_reason(error)} Run this again later.") from None
    view = address.how_to_view(run.experiment_id, run.id)
    return {"mlflow_run_id": run.id, "metrics_sent": run.metrics_sent, "samples_sent": sent, "view": view}


def _send_metrics(run: MlflowRun, journal: JournalReader, samples: list[str]) -> None:
    """Adds the samples that it comes across to `samples`."""
    entries = journal.new_entries()
    while some := list(islice(entries, _ENTRIES_AT_ONCE)):
        run.send_metrics(some)
        samples += [entry.file for entry in some if entry.file]


def _reason(error: Exception) -> str:
    text = " ".join(str(error).split())
    if "Host header" in text:
        return "it refuses this host name. Add the name to the server's --allowed-hosts."
    if "Connection" in text or "timeout" in text.lower():
        return "it does not answer."
    return f"{text[:300].rstrip('.')}."
