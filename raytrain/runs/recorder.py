"""Rank 0's hand on the run folder. Everything is written in the background, so that no step waits for storage."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from raytrain.config.settings import CheckpointSettings
from raytrain.errors import RaytrainError, StorageError
from raytrain.runs.attempts import Attempt, Ending, Heartbeat
from raytrain.runs.checkpoints import Checkpoint, Contents, Manifest
from raytrain.runs.folder import RunFolder
from raytrain.runs.journal import Entry, JournalWriter
from raytrain.runs.saving import CheckpointWriter
from raytrain.storage.location import Location
from raytrain.storage.retries import RETRY_POLICY

_HEARTBEAT_SECONDS = 2
_GRACE_SECONDS = 10.0
"""For a disk that is full for a moment. A remote store has had `cluster.outage_seconds` by the time it raises."""


class Recorder:
    def __init__(self, run: RunFolder, attempt: Attempt, launch: str, settings: CheckpointSettings) -> None:
        self.run, self.attempt, self._launch = run, attempt, launch
        self.stop_requested = self._closed = False
        self._journal = JournalWriter(run, attempt.number)
        self._writer = CheckpointWriter(run.checkpoints, settings, attempt.number, self._require_owner, self._flush)
        self._samples: deque[tuple[Entry, bytes]] = deque()
        self._progress: tuple[int, int, dict[str, float]] | None = None
        self._failure: BaseException | None = None
        self._flushing = threading.Lock()
        self._closing = threading.Event()
        self._saver = ThreadPoolExecutor(1, "raytrain-save")
        self._save: Future[None] | None = None
        self._keeper = threading.Thread(target=self._keep_up, name="raytrain-journal", daemon=True)
        self._keeper.start()

    def resume_from(self, checkpoint: Checkpoint) -> None:
        """Mends pointers that lag or lead, and writes off the checkpoints that were passed over."""
        self._writer.unsound = {name for name in self.run.checkpoints.folders() if name > checkpoint.name}
        self._writer.point_at(checkpoint.name, checkpoint.manifest)

    def log(self, entry: Entry) -> None:
        self._journal.append(entry)

    def log_sample(self, step: int, name: str, content: bytes, text: str | None) -> Location:
        file = f"samples/step-{step:08d}-{name}"
        self._samples.append((Entry(kind="sample", step=step, file=file, text=text), content))
        return self.run.location / file

    def progress(self, step: int, epoch: int, metrics: dict[str, float]) -> None:
        """Notes where training is, and raises what has gone wrong in the background."""
        self._progress = step, epoch, metrics
        if self._failure:
            raise self._failure
        if self._save and self._save.done():
            self.wait()

    def save(self, serialize: Callable[[], tuple[Manifest, Contents]]) -> None:
        """Starts a save, after the one in flight."""
        self.wait()
        self._save = self._saver.submit(lambda: self._writer.commit(*serialize()))

    @property
    def is_saving(self) -> bool:
        return self._save is not None and not self._save.done()

    def wait(self) -> None:
        save, self._save = self._save, None
        if save:
            save.result()

    def close(self, ending: Ending | None) -> None:
        self.wait()
        self._halt()
        self._flush()
        self._beat()
        if ending:
            self.attempt.end(ending)
        self._closed = True

    def abandon(self) -> None:
        """After an error: keeps what can be kept, and hides nothing of that error. The driver records the outcome."""
        if self._closed:
            return
        with RETRY_POLICY.lasting(0), contextlib.suppress(RaytrainError):
            self._halt()
            if isinstance(self._failure, StorageError):
                return
            self._require_owner()
            self._flush()
            self._beat()

    def _halt(self) -> None:
        self._closing.set()
        self._keeper.join()
        self._saver.shutdown()

    def _require_owner(self) -> None:
        self.run.attempts.require_owner(self.attempt, self._launch)

    def _flush(self) -> None:
        with self._flushing:
            while self._samples:
                entry, content = self._samples[0]
                (self.run.location / str(entry.file)).write(content)
                self._journal.append(entry)
                self._samples.popleft()
        self._journal.flush()

    def _beat(self) -> None:
        if self._progress:
            step, epoch, metrics = self._progress
            self.attempt.beat(Heartbeat(time=time.time(), step=step, epoch=epoch, metrics=metrics))

    def _keep_up(self) -> None:
        """A run that cannot write could neither save nor be seen or stopped, so it ends before more steps are lost."""
        is_local = self.run.location.is_local
        next_beat = 0.0
        failing_since: float | None = None
        while not self._closing.wait(0.5 if is_local else 1):
            started = time.monotonic()
            try:
                beat_is_due = started >= next_beat
                if beat_is_due or is_local:  # On a disk, any write would bring a deleted folder back.
                    self._require_owner()
                if beat_is_due:
                    self._beat()
                    next_beat = time.monotonic() + _HEARTBEAT_SECONDS
                self.stop_requested = self.stop_requested or self.attempt.stop_requested()
                self._flush()
                failing_since = None
            except Exception as error:
                failing_since = failing_since or started
                if not isinstance(error, StorageError) or time.monotonic() - failing_since > _GRACE_SECONDS:
                    self._failure = error
                    return
