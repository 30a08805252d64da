"""Commits a checkpoint: the files, the journal, the manifest, the pointers and pruning, in that order."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

from raytrain.config.settings import CheckpointSettings
from raytrain.errors import StorageError
from raytrain.runs.checkpoints import MANIFEST, CheckpointName, Checkpoints, Contents, Manifest, Pointer, StoredFile
from raytrain.runs.initial import remove_initial
from raytrain.storage.disk import DRAFT_NAME
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedError


@dataclass
class CheckpointWriter:
    checkpoints: Checkpoints
    settings: CheckpointSettings
    attempt: int
    require_owner: Callable[[], None]
    flush_journal: Callable[[], None]
    unsound: set[CheckpointName] = field(default_factory=set)
    """Checkpoints that the resume passed over. They must not count among those kept."""
    _kept: dict[CheckpointName, Manifest] = field(default_factory=dict)
    """Those that are kept for good pile up, so their manifests are read only once."""
    _has_saved: bool = False

    def commit(self, manifest: Manifest, files: Contents) -> None:
        name = CheckpointName(self.attempt, manifest.step)
        folder = self.checkpoints.location(name)
        self.require_owner()
        _write_files(folder, files)
        every = self.settings.keep_every_steps
        manifest.files = {file: StoredFile.of(content) for file, content in files.items()}
        manifest.kept = every is not None and manifest.step % every == 0
        self.flush_journal()
        self.require_owner()
        (folder / MANIFEST).write(manifest.to_bytes())
        self.point_at(name, manifest)
        self._prune(set(files))
        if not self._has_saved:
            remove_initial(self.checkpoints.run)
            self._has_saved = True

    def point_at(self, name: CheckpointName, manifest: Manifest) -> None:
        self.require_owner()
        self._write_pointer("latest.json", name, manifest)
        best = CheckpointName.parse(manifest.best or "")
        with contextlib.suppress(DamagedError):
            if best and (found := self.checkpoints.manifest(best)):
                self._write_pointer("best.json", best, found)
                return
        (self.checkpoints.run / "best.json").remove()

    def _write_pointer(self, file: str, name: CheckpointName, manifest: Manifest) -> None:
        pointer = Pointer(folder=f"checkpoints/{name}", step=manifest.step, epoch=manifest.epoch, batch=manifest.batch)
        (self.checkpoints.run / file).write(pointer.to_bytes())

    def _prune(self, usual_files: set[str]) -> None:
        folders = self.checkpoints.folders()
        committed = list(self.checkpoints.committed(self._kept))
        sound = [item for item in committed if item[0] not in self.unsound]
        self._kept |= {name: manifest for name, manifest in sound if manifest.kept}
        spared: set[str | None] = set(map(str, self._kept))
        # A resume may fall back to any of the newest, and will then need the best that it names.
        for name, manifest in sound[: self.settings.keep]:
            spared |= {str(name), manifest.best, manifest.scheduled_best, *manifest.earlier_bests}
        own_files = {name: usual_files | set(manifest.files) for name, manifest in committed}
        for name in folders:
            if str(name) not in spared and name.attempt <= self.attempt:
                self.require_owner()
                _delete(self.checkpoints.location(name), own_files.get(name, usual_files))


def _delete(folder: Location, own_files: set[str]) -> None:
    """What a user has put in a checkpoint's folder stays, and so does a checkpoint that they have linked to."""
    if folder.is_link:
        return
    (folder / MANIFEST).remove()
    present = folder.names()
    own = [name for name in present if name in own_files or DRAFT_NAME.fullmatch(name)]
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
