"""Rank 0's record of an attempt in the run folder: the journal, samples, the heartbeat and the outcome."""

import contextlib
import threading
import time
from collections import deque

from raytrain.config.settings import CheckpointSettings
from raytrain.errors import RaytrainError, StorageError
from raytrain.periodic import Periodic
from raytrain.runs.attempts import Attempt, Ending, Heartbeat
from raytrain.runs.folder import RunFolder
from raytrain.runs.journal import Entry, JournalWriter
from raytrain.runs.saving import CheckpointWriter
from raytrain.storage.location import Location
from raytrain.storage.retries import RETRY_POLICY

_HEARTBEAT_SECONDS = 2
_BEATS_FOR_SPEED = 900
_GRACE_SECONDS = 10.0
"""How long a disk may refuse writes. A remote store has had `cluster.outage_seconds` by the time it raises."""


class Recorder:
    """Queues what training reports, and writes it from a background thread, so that no step waits for storage.

    That thread also looks for a request to stop. Checkpoints go straight to `writer`, which closes with the recorder.
    """

    def __init__(self, run: RunFolder, attempt: Attempt, launch: str, settings: CheckpointSettings) -> None:
        self.attempt = attempt
        self.writer = CheckpointWriter(run.checkpoints, settings, attempt.number, self._require_owner, self._flush)
        self.stop_requested = False
        self._run = run
        self._launch = launch
        self._journal = JournalWriter(run, attempt.number)
        self._samples: deque[tuple[Entry, bytes]] = deque()
        self._samples_lock = threading.Lock()
        self._progress: tuple[int, int, dict[str, float], int | None] | None = None
        self._recent: deque[tuple[float, int]] = deque(maxlen=_BEATS_FOR_SPEED)
        """The time and the step of the latest heartbeats."""
        self._next_heartbeat = 0.0
        self._failing_since: float | None = None
        self._failure: Exception | None = None
        self._closed = False
        self._thread = Periodic("journal", 0.5 if run.location.is_local else 1, self._sync)
        self._thread.start()

    def log(self, entry: Entry) -> None:
        self._journal.append(entry)

    def log_sample(self, step: int, name: str, content: bytes, text: str | None = None) -> Location:
        """Queues a file for the samples folder, and returns where it will be."""
        file = f"samples/step-{step:08d}-{name}"
        self._samples.append((Entry(kind="sample", step=step, file=file, text=text), content))
        return self._run.location / file

    def set_progress(self, step: int, epoch: int, metrics: dict[str, float], last_step: int | None = None) -> None:
        """Sets what the next heartbeat says, and raises any error that the background thread has met."""
        self._progress = step, epoch, metrics, last_step
        if self._failure:
            raise self._failure

    def flush(self) -> None:
        """Returns once every checkpoint, sample and journal entry so far is stored."""
        self.writer.wait()
        self._flush()

    def close(self, ending: Ending | None) -> None:
        """Writes all that is left, and then the outcome, unless the run goes on with other workers."""
        self.writer.wait()
        self._stop_threads()
        self._flush()
        self._write_heartbeat()
        if ending:
            self.attempt.end(ending)
        self._closed = True

    def abandon(self) -> None:
        """Closes after an error, writing what it can without hiding that error. The driver records the outcome."""
        if self._closed:
            return
        with RETRY_POLICY.retrying_for(0), contextlib.suppress(RaytrainError):
            self._stop_threads()
            if isinstance(self._failure, StorageError):
                return
            self._require_owner()
            self._flush()
            self._write_heartbeat()

    def _stop_threads(self) -> None:
        self._thread.close()
        self.writer.close()

    def _require_owner(self) -> None:
        self._run.attempts.require_owner(self.attempt, self._launch)

    def _flush(self) -> None:
        """Writes the queued samples and journal entries. A sample is written before the entry that names it."""
        with self._samples_lock:
            while self._samples:
                entry, content = self._samples[0]
                (self._run.location / str(entry.file)).write(content)
                self._journal.append(entry)
                self._samples.popleft()
        self._journal.flush()

    def _write_heartbeat(self) -> None:
        if not self._progress:
            return
        step, epoch, metrics, last_step = self._progress
        heartbeat = Heartbeat(time=time.time(), step=step, epoch=epoch, metrics=metrics, last_step=last_step)
        self._recent.append((heartbeat.time, step))
        first_time, first_step = self._recent[0]
        if last_step and step > first_step:
            heartbeat.seconds_left = (last_step - step) * (heartbeat.time - first_time) / (step - first_step)
        self.attempt.write_heartbeat(heartbeat)

    def _sync(self) -> None:
        """Does one round of the background thread's work.

        A run that cannot write could neither save nor be seen or stopped, so it ends before more steps are lost.
        """
        if self._progress is None:  # Training has not begun.
            return
        started = time.monotonic()
        try:
            heartbeat_is_due = started >= self._next_heartbeat
            # On a disk, any write would bring a deleted folder back.
            if heartbeat_is_due or self._run.location.is_local:
                self._require_owner()
            if heartbeat_is_due:
                self._write_heartbeat()
                self._next_heartbeat = time.monotonic() + _HEARTBEAT_SECONDS
            self.stop_requested = self.stop_requested or self.attempt.stop_requested()
            self._flush()
            self._failing_since = None
        except Exception as error:
            self._failing_since = self._failing_since or started
            if not isinstance(error, StorageError) or time.monotonic() - self._failing_since > _GRACE_SECONDS:
                self._failure = error
                self._thread.cancel()
