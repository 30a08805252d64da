"""Writes checkpoints to the run folder in the background, and prunes the old ones."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import psutil

from raytrain.config.settings import CheckpointSettings
from raytrain.errors import StorageError
from raytrain.runs.checkpoints import (
    MANIFEST,
    Checkpoint,
    CheckpointName,
    Checkpoints,
    Contents,
    Manifest,
    Pointer,
    StoredFile,
)
from raytrain.runs.initial import remove_initial
from raytrain.runs.pieces import PART_NAME, PIECE_NAME, part_name
from raytrain.storage.disk import DRAFT_NAME
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedError

_OWN_NAMES = (DRAFT_NAME, PART_NAME, PIECE_NAME)

Serialize = Callable[[], tuple[Manifest, Contents]]


@dataclass(frozen=True)
class WriteCost:
    """Is what one save took in the background, from its checksums to its pruning."""

    seconds: float
    processor_seconds: float


@dataclass
class PartWriter:
    """Writes one rank's files of each checkpoint in turn, from a thread of its own that uses no collective."""

    checkpoints: Checkpoints
    settings: CheckpointSettings
    attempt: int

    def __post_init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "raytrain-save")
        self._pending: deque[Future[None]] = deque()
        self._waiting: dict[int, Serialize] = {}
        self._closing = threading.Event()
        self._has_failed = False
        self._cost: WriteCost | None = None

    def save(self, step: int, serialize: Serialize) -> None:
        """Queues a save. `serialize` runs in the background too."""
        self._waiting[step] = serialize
        self._pending.append(self._executor.submit(self._write, step))

    def is_waiting(self, step: int) -> bool:
        return step in self._waiting

    def drop(self, step: int) -> bool:
        """Takes a save out of the queue, and returns whether it was still there."""
        return self._waiting.pop(step, None) is not None

    def pop_cost(self) -> WriteCost | None:
        """Returns the cost of the last save, once."""
        if cost := self._cost:
            self._cost = None
        return cost

    @property
    def is_saving(self) -> bool:
        return bool(self._pending) and not self._pending[-1].done()

    def wait(self) -> None:
        """Waits for every save, and raises the error of one that failed."""
        while self._pending:
            self.wait_for_one()

    def wait_for_one(self) -> None:
        self._pending.popleft().result()

    def raise_failure(self) -> None:
        while self._pending and self._pending[0].done():
            self.wait_for_one()

    def close(self) -> None:
        self._closing.set()
        self._executor.shutdown()

    def commit(self, manifest: Manifest, files: Contents) -> None:
        _write_files(self.checkpoints.location(CheckpointName(self.attempt, manifest.step)), files)

    def _write(self, step: int) -> None:
        serialize = self._waiting.pop(step, None)
        if serialize is None or self._has_failed:
            return
        start = time.perf_counter()
        used = _processor_seconds()
        try:
            self.commit(*serialize())
        except Exception:
            self._has_failed = True  # A later checkpoint may need this one.
            raise
        self._cost = WriteCost(time.perf_counter() - start, _processor_seconds() - used)


@dataclass
class CheckpointWriter(PartWriter):
    """Is rank 0's writer, which also commits the attempt's checkpoints, one at a time.

    Before it commits or deletes anything it calls `require_owner`, which raises if a newer attempt has the run.
    """

    require_owner: Callable[[], None]
    flush_journal: Callable[[], None]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._passed_over: set[CheckpointName] = set()
        """Checkpoints that the resume could not use. They must not count among those kept."""
        self._permanent: dict[CheckpointName, Manifest] = {}
        """Checkpoints that are never pruned. They pile up, so their manifests are read only once."""
        self._has_saved = False

    def resume_from(self, checkpoint: Checkpoint) -> None:
        """Points latest.json and best.json at what the run resumes from, and gives up every newer checkpoint."""
        self._passed_over = {name for name in self.checkpoints.folders() if name > checkpoint.name}
        self._update_pointers(checkpoint.name, checkpoint.manifest)

    def commit(self, manifest: Manifest, files: Contents) -> None:
        """Writes the files, the journal, the manifest and the pointers, in that order, and then prunes.

        The checkpoint exists once its manifest does, so a kill at any point leaves the last one usable.
        """
        name = CheckpointName(self.attempt, manifest.step)
        folder = self.checkpoints.location(name)
        self.require_owner()
        for file, stored in manifest.shared.items():
            if not self._has_saved:
                stored.frozen_in(self.checkpoints.run, file).write(files[file])
        files = {file: content for file, content in files.items() if file not in manifest.shared}
        _write_files(folder, files)
        every = self.settings.keep_every_steps
        files = {file: content for file, content in files.items() if not PIECE_NAME.fullmatch(file)}
        files |= {file: self._await_part(folder / file) for file in map(part_name, range(1, manifest.parts))}
        manifest.files = {file: StoredFile.of(content) for file, content in files.items()}
        manifest.kept = every is not None and manifest.step % every == 0
        self.flush_journal()
        self.require_owner()
        (folder / MANIFEST).write(manifest.to_bytes())
        self._update_pointers(name, manifest)
        self._prune(name, set(files))
        if not self._has_saved:
            remove_initial(self.checkpoints.run)
            self._has_saved = True

    def _await_part(self, file: Location) -> bytes:
        """Waits for another rank's part. If that rank fails instead, the attempt ends and closes this writer."""
        while (content := file.read()) is None:
            if self._closing.wait(0.01 if file.is_local else 0.1):
                raise StorageError(f"{file} was not written, so that save is unfinished. Run the command again.")
        return content

    def _update_pointers(self, name: CheckpointName, manifest: Manifest) -> None:
        self.require_owner()
        self._write_pointer("latest.json", name, manifest)
        best = CheckpointName.parse(manifest.best or "")
        with contextlib.suppress(DamagedError):
            if best and (best_manifest := self.checkpoints.manifest(best)):
                self._write_pointer("best.json", best, best_manifest)
                return
        (self.checkpoints.run / "best.json").remove()

    def _write_pointer(self, file: str, name: CheckpointName, manifest: Manifest) -> None:
        pointer = Pointer(folder=f"checkpoints/{name}", step=manifest.step, epoch=manifest.epoch, batch=manifest.batch)
        (self.checkpoints.run / file).write(pointer.to_bytes())

    def _prune(self, newest: CheckpointName, usual_files: set[str]) -> None:
        """Deletes all but the newest, those they name and the permanent. An unfinished one loses its `usual_files`."""
        folders = self.checkpoints.folders()
        committed = dict(self.checkpoints.committed(self._permanent))
        usable = [(name, manifest) for name, manifest in committed.items() if name not in self._passed_over]
        self._permanent |= {name: manifest for name, manifest in usable if manifest.kept}
        keep: set[str | None] = set(map(str, self._permanent))
        # A resume may fall back to any of the newest, and will then need the best and the anchors that it names.
        for name, manifest in usable[: self.settings.keep]:
            keep |= {str(name), manifest.best, manifest.scheduled_best, *manifest.earlier_bests, *manifest.anchors}
        for name in folders:
            if str(name) not in keep and name < newest:  # Other ranks may have begun the next save.
                self.require_owner()
                own_files = usual_files.union(committed[name].files) if name in committed else usual_files
                _delete(self.checkpoints.location(name), own_files)


def _processor_seconds() -> float:
    """Adds the time of this thread, and of the one in which fsspec makes a remote store's requests."""
    remote = {thread.native_id for thread in threading.enumerate() if thread.name == "fsspecIO"}
    threads = psutil.Process().threads() if remote else []
    return time.thread_time() + sum(each.user_time + each.system_time for each in threads if each.id in remote)


def _delete(folder: Location, own_files: set[str]) -> None:
    """Deletes a checkpoint, its manifest first. A user's own files stay, and so does a folder that is a link."""
    if folder.is_link:
        return
    (folder / MANIFEST).remove()
    present = folder.names()
    own = [name for name in present if name in own_files or any(kind.fullmatch(name) for kind in _OWN_NAMES)]
    if own == present:
        folder.remove()
    else:
        for name in own:
            (folder / name).remove()


def _write_files(folder: Location, files: Contents) -> None:
    try:
        for file, content in files.items():
            (folder / file).write(content)
            (folder / file).expect_size(len(content))
    except StorageError:
        # On a full disk, this leaves room to record why the run failed.
        if folder.is_local and (folder / MANIFEST).info() is None:
            with contextlib.suppress(StorageError):
                folder.remove()
        raise
